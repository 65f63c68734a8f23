"""From an emitted kernel and a call's values to commands on a queue."""
