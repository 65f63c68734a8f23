"""From a graph to scheduled loop nests."""
