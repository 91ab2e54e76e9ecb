"""The training loop and its objectives: damage assessment, domain adaptation and land cover."""
