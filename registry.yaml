# Named models, datasets, metrics and suites. The format is in docs/registry.md.
# This file is installed as the default; a ./registry.yaml of your own is laid over it.
models:
  resnet18: {use: "timm:resnet18.a1_in1k"}
  resnet18-untrained: {use: "timm:resnet18.a1_in1k", weights: untrained}
  resnet50: {use: "timm:resnet50.a1_in1k"}
  resnet50-untrained: {use: "timm:resnet50.a1_in1k", weights: untrained}
  vgg16: {use: "timm:vgg16.tv_in1k"}
  convnext-tiny: {use: "timm:convnext_tiny.fb_in1k"}
  efficientnet-b0: {use: "timm:efficientnet_b0.ra_in1k"}
  mobilenetv3-small: {use: "timm:mobilenetv3_small_100.lamb_in1k"}
  vit-small: {use: "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"}

suites:
  quick:
    models: [pixels, resnet18-untrained, resnet18]
    datasets: [simulated-v1, cowley2023-210325, kriegeskorte2008-monkey-it, kriegeskorte2008-human-it]
    metrics: [pls, ridge, rsa, cka]
