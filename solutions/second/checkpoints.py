"""Checkpoint file names of the second place solution."""

_FILE_NAME_TEMPLATES = (  # architecture, name, folds
    ("dpn92_loc", "localization_dpn_unet_dpn92_{}_best_dice", (0, 1, 2, 3)),
    ("densenet161_loc", "localization_densenet_unet_densenet161_3_{}_best_dice", (0, 1)),
    ("dpn92_cls", "softmax_dpn_seamese_unet_shared_dpn92_{}_best_xview", (0, 2)),
    ("dpn92_cls", "pseudo_dpn_seamese_unet_shared_dpn92_{}_best_xview", (0, 2)),
    ("densenet161_cls", "softmax_densenet_seamese_unet_shared_densenet161_{}_best_xview", (0, 2)),
    ("densenet161_cls", "pseudo_densenet_seamese_unet_shared_densenet161_{}_best_xview", (0, 2)),
    ("seresnext50_cls", "pseudo_scseresnext_seamese_unet_shared_seresnext50_{}_best_xview", (0, 1, 2, 3)),
    ("efficientnetb2_cls", "softmax_sampling_efficient_seamese_unet_shared_efficientnet-b2_{}_best_xview", (0, 1)),
    ("resnext101_cls", "sgd_resnext_seamese_unet_shared_resnext101_{}_best_xview", (0,)),
)
CHECKPOINTS = {name.format(fold): architecture for architecture, name, folds in _FILE_NAME_TEMPLATES for fold in folds}
