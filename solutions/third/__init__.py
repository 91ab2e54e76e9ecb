"""The third place solution of the xView2 challenge."""
