"""The first place solution of the xView2 challenge."""
