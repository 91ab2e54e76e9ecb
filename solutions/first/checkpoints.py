"""Checkpoint file names of the first place solution."""

_FILE_NAME_TEMPLATES = {
    "res34_loc": ["res34_loc_{}_1_best"],
    "res50_loc": ["res50_loc_{}_tuned_best"],
    "dpn92_loc": ["dpn92_loc_{}_tuned_best"],
    "se154_loc": ["se154_loc_{}_1_best"],
    "res34_cls": ["res34_cls2_{}_tuned_best"],
    # The single-pair script reads the first name, and the training script writes the second.
    "res50_cls": ["res50_cls_cce_{}_tuned2_best", "res50_cls_cce_{}_tuned_best"],
    "dpn92_cls": ["dpn92_cls_cce_{}_tuned_best"],
    "se154_cls": ["se154_cls_cce_{}_tuned_best"],
}
CHECKPOINTS = [  # (architecture, accepted file names)
    (architecture, tuple(name.format(seed) for name in names))
    for architecture, names in _FILE_NAME_TEMPLATES.items()
    for seed in range(3)
]
