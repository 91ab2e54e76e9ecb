"""Published values from Tables 1 and 2 of Zhang et al. 2022.

Each tuple holds the mean IoU, class standard deviation, lowest class IoU, bottom 30% IoU and top 30% IoU.
"""

PUBLISHED_FAIRNESS_METRICS = {
    "fairness-a": {
        "U-Net": {"rural": (0.639, 0.106, 0.453, 0.491, 0.742), "urban": (0.595, 0.0946, 0.474, 0.480, 0.705)},
        "DeepLabV3+": {"rural": (0.632, 0.0982, 0.473, 0.504, 0.740), "urban": (0.597, 0.0896, 0.473, 0.489, 0.706)},
    },
    "fairness-b": {
        "No adaptation": {"rural": (0.364, 0.200, 0.0609, 0.098, 0.581), "urban": (0.486, 0.135, 0.244, 0.317, 0.630)},
        "CBST": {"rural": (0.374, 0.215, 0.0172, 0.0943, 0.609), "urban": (0.523, 0.105, 0.362, 0.398, 0.647)},
        "IAST": {"rural": (0.376, 0.223, 0.0304, 0.0772, 0.598), "urban": (0.493, 0.135, 0.232, 0.327, 0.640)},
    },
}
