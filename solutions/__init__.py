"""Published models: the xView2 winners and ChangeOS, one package each."""
