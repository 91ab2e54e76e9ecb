"""The fourth place solution of the xView2 challenge."""
