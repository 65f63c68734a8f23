"""What a fused function computes with: stand-ins for its arrays and numbers, which record a graph."""
