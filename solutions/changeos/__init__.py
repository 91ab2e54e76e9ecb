"""ChangeOS (Zheng et al. 2021), as its author retrained it on Swin-T."""
