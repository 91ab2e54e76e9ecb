"""The second place solution of the xView2 challenge."""
