"""The registry and the networks. Importing a network's module registers it, so this is the order of `models`."""

from importlib import import_module

for _name in (
    *("hsinet", "hsinet_tiles", "inception_fsca", "densenet_fsca", "s3at"),
    *("hybridsn", "ssrn", "dbda", "spectral_vit", "ssftt", "ctmixer"),
    *("epscgan", "fcn", "unet", "segnet"),
    *("svm", "random_forest", "spectral_mlp"),
    *("wdcnn", "vgg", "resnets", "alexnet", "pretrained"),
):
    import_module(f"{__name__}.{_name}")
