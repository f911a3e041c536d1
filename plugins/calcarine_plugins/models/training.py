"""What a timm weight tag says about training. What a tag does not state stays unknown."""

DATA = {
    "in1k": "ImageNet-1k",
    "in12k": "ImageNet-12k",
    "in21k": "ImageNet-21k",
    "in22k": "ImageNet-21k",
    "ig1b": "Instagram-1B",
    "yfcc100m": "YFCC100M",
    "laion2b": "LAION-2B",
    "laion400m": "LAION-400M",
    "lvd142m": "LVD-142M",
    "lvd1689m": "LVD-1689M",
    "openai": "WIT-400M",
    "webli": "WebLI",
}
OBJECTIVES = {
    "self-supervised": {"dino", "dinov2", "dinov3", "mae", "fcmae", "mim", "beit", "beitv2", "eva", "eva02"},
    "semi-supervised": {"ssl", "swsl", "ns", "ssld"},
    "weakly supervised": {"wsl", "swag"},
    "image-text": {"clip", "siglip", "openai", "laion2b", "laion400m", "webli"},
}


def training_of(architecture: str, tag: str, has_classifier: bool) -> tuple[str, str]:
    """The training data and the objective."""
    words = tag.split("_")
    data = ", then ".join(dict.fromkeys(DATA[word] for word in words if word in DATA))
    objectives = [name for name, marks in OBJECTIVES.items() if marks & {*words, *architecture.split("_")}]
    labelled = has_classifier and any(word.startswith("in") and word in DATA for word in words)
    return data, ", then ".join(objectives[:1] + ["supervised"] * labelled)
