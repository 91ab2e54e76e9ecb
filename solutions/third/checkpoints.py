"""Checkpoint file names of the third place solution, each with its probability multipliers for classes 0..4."""

_MULTIPLIERS_BY_RUN = {
    "Dec30_15_34_resnet34_unet_v2_512_fold0_fp16_pseudo": (0.51244243, 1.42747062, 1.23648384, 0.90290896, 0.88912514),
    "Dec30_15_34_resnet101_fpncatv2_256_512_fold0_fp16_pseudo": (
        0.50847073,
        1.15392272,
        1.2059733,
        1.1340391,
        1.03196719,
    ),
    "Dec22_22_24_seresnext50_unet_v2_512_fold1_fp16": (0.54324459, 1.76890163, 1.20782899, 0.85128004, 0.83100698),
    "Dec31_02_09_resnet34_unet_v2_512_fold1_fp16_pseudo": (0.48269921, 1.22874469, 1.38328066, 0.96695393, 0.91348539),
    "Dec31_03_55_densenet201_fpncatv2_256_512_fold1_fp16_pseudo": (
        0.48804137,
        1.14809462,
        1.24851827,
        1.11798428,
        1.00790482,
    ),
    "Dec17_19_12_inceptionv4_fpncatv2_256_512_fold2_fp16": (0.34641084, 1.63486251, 1.14186036, 0.86668715, 1.12193125),
    "Dec27_14_08_densenet169_unet_v2_512_fold2_fp16": (0.55429115, 1.34944309, 1.1087044, 0.89542089, 1.17257541),
    "Dec31_12_45_resnet34_unet_v2_512_fold2_fp16_pseudo": (0.65977938, 1.50252452, 0.97098732, 0.74048182, 1.08712367),
    "Dec15_23_24_resnet34_unet_v2_512_fold3": (0.84090623, 1.02953555, 1.2526516, 0.9298182, 0.94053529),
    "Dec21_11_50_seresnext50_unet_v2_512_fold3_fp16": (0.43108046, 1.30222898, 1.09660616, 0.94958969, 1.07063753),
    "Dec31_18_17_efficientb4_fpncatv2_256_512_fold3_fp16_pseudo": (
        0.59338243,
        1.17347438,
        1.186104,
        1.06860638,
        1.03041829,
    ),
    "Dec19_06_18_resnet34_unet_v2_512_fold4_fp16": (0.83915734, 1.02560309, 0.77639015, 1.17487775, 1.05632771),
    "Dec27_14_37_resnet101_unet_v2_512_fold4_fp16": (0.57414314, 1.19599486, 1.05561912, 0.98815567, 1.2274592),
}
CHECKPOINTS = {f"{run}_crops.pth": multipliers for run, multipliers in _MULTIPLIERS_BY_RUN.items()}
