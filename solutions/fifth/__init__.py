"""The fifth place solution of the xView2 challenge."""
