"""The Siamese U-Net of Gholami et al. 2022, with its weights."""
