"""Further models, first run after lint had been tuned on the other two batches."""

from functools import partial as later

import torch
from torch import rand, randint, randn

from benchmarks.sweep import case, images, tokens

SMALL = {"dim": 16, "depth": 2, "heads": 2}


def torchvision():
    from torchvision import models

    plain = {"weights_backbone": None, "num_classes": 3}
    yield case("lraspp", later(models.segmentation.lraspp_mobilenet_v3_large, **plain), images(64))
    yield case("squeezenet", models.squeezenet1_1, images(64))
    yield case("swin", later(models.SwinTransformer, [4, 4], 8, [2, 2], [1, 2], [4, 4]), images(64))


def timm():
    from timm import create_model

    for name in ("levit_128s", "xcit_nano_12_p16_224"):
        yield case(name, later(create_model, name), images(224))
    for name in ("repvit_m0_9", "ghostnet_050", "mobileone_s0"):
        yield case(name, later(create_model, name), images(64))


def transformers():
    import transformers as t

    def built(cls, **config):
        return lambda: cls(cls.config_class(**config))

    ids = tokens()
    layers = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    layers |= {"num_attention_heads": 2}
    text, vision = layers | {"vocab_size": 50}, layers | {"image_size": 32, "patch_size": 8}
    yield case(
        "Albert", built(t.AlbertForSequenceClassification, **text), ids, labels=randint(2, (3,))
    )
    yield case("Electra", built(t.ElectraForPreTraining, **text), ids)
    yield case("Dinov2", built(t.Dinov2ForImageClassification, **vision), images())
    yield case("Beit", built(t.BeitForMaskedImageModeling, use_mask_token=True, **vision), images())
    yield case(
        "Siglip", built(t.SiglipModel, text_config=text, vision_config=vision), ids, images()
    )
    yield case(
        "Mamba",
        built(t.MambaForCausalLM, vocab_size=50, hidden_size=16, num_hidden_layers=2),
        ids,
        labels=ids,
    )
    series = {"num_input_channels": 2, "context_length": 16, "patch_length": 4, "patch_stride": 4}
    yield case(
        "PatchTST", built(t.PatchTSTForPretraining, do_mask_input=True, **series), randn(3, 16, 2)
    )


def diffusers():
    import diffusers as d

    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 4, "cross_attention_dim": 8}
    unet = later(d.UNet2DConditionModel, down_block_types=down, up_block_types=up, **sizes)
    steps = torch.tensor([1, 5, 9])
    yield case("Conditional", unet, images(8, 4), steps, randn(3, 5, 8))
    yield case("Tiny", d.AutoencoderTiny, images(16))
    prior = later(d.PriorTransformer, 2, 4, 2, 8, 5)
    yield case("Prior", prior, randn(3, 8), steps, randn(3, 8), randn(3, 5, 8))


def monai():
    from monai.networks import nets

    yield case(
        "AttentionUnet", later(nets.AttentionUnet, 2, 1, 2, (4, 8, 16), (2, 2)), images(16, 1)
    )
    yield case("UNetPlusPlus", later(nets.BasicUNetPlusPlus, 2, features=[4] * 6), images(32, 1))
    yield case("VQVAE", later(nets.VQVAE, 2, 1, 1, (8, 8, 8), 1, 8), images(32, 1))
    yield case("VNet", later(nets.VNet, 2), images(32, 1))


def segmentation_models_pytorch():
    import segmentation_models_pytorch as smp

    for cls in (smp.DeepLabV3Plus, smp.Linknet, smp.Segformer):
        yield case(cls.__name__, later(cls, "resnet18", encoder_weights=None), images(64))


def torch_geometric():
    from torch_geometric import nn as g

    nodes, edges = randn(10, 4), randint(10, (2, 30))
    yield case("GIN", later(g.GIN, 4, 8, 2, jk="lstm"), nodes, edges)
    yield case("GraphUNet", later(g.GraphUNet, 4, 8, 2, 2), nodes, edges)
    yield case("TopK", later(g.TopKPooling, 4), nodes, edges)
    yield case("TransE", later(g.TransE, 10, 3, 8), edges[0], randint(3, (30,)), edges[1])
    yield case("LightGCN", later(g.LightGCN, 10, 8, 2), edges)


def vit_pytorch():
    from vit_pytorch import cait, deepvit, nest, pit

    sizes = {"image_size": 32, "patch_size": 8, "num_classes": 4, "mlp_dim": 32, **SMALL}
    yield case("CaiT", later(cait.CaiT, cls_depth=1, **sizes), images())
    yield case("DeepViT", later(deepvit.DeepViT, **sizes), images())
    yield case("PiT", later(pit.PiT, **sizes | {"depth": (1, 1)}), images())
    nested = {"dim": 8, "heads": 2, "num_hierarchies": 2, "block_repeats": 1}
    yield case(
        "NesT", later(nest.NesT, image_size=32, patch_size=4, num_classes=4, **nested), images()
    )


def x_transformers():
    import x_transformers as x

    side = {"num_tokens": 50, "depth": 1, "heads": 2, "max_seq_len": 16}
    both = {f"{prefix}_{name}": size for prefix in ("enc", "dec") for name, size in side.items()}
    yield case("XTransformer", later(x.XTransformer, dim=16, **both), tokens(), tokens())
    wrapper = later(x.TransformerWrapper, num_tokens=50, max_seq_len=16, num_memory_tokens=2)
    yield case(
        "CrossAttends",
        lambda: wrapper(attn_layers=x.Encoder(cross_attend=True, **SMALL)),
        tokens(),
        context=randn(3, 4, 16),
    )


def vector_quantize_pytorch():
    import vector_quantize_pytorch as v

    yield case("SimVQ", later(v.SimVQ, 8, 16), randn(3, 20, 8))
    yield case(
        "ResidualFSQ", later(v.ResidualFSQ, dim=8, levels=[4, 4], num_quantizers=2), randn(3, 20, 8)
    )


def pythae():
    from pythae import models

    for name in ("IWAE", "VAMP", "WAE_MMD", "Adversarial_AE"):
        cls = getattr(models, name)
        config = getattr(models, f"{name}Config", None) or getattr(models, f"{name}_Config")
        yield case(name, later(cls, config(input_dim=(1, 8, 8))), {"data": images(8, 1)})


def spandrel():
    from spandrel.architectures import SAFMN, Compact, DnCNN

    yield case("Compact", later(Compact.Compact, num_feat=8, num_conv=2), images(8))
    yield case("SAFMN", later(SAFMN.SAFMN, dim=8, n_blocks=1), images(16))
    yield case("DnCNN", later(DnCNN.DnCNN, nc=8, nb=3), images(8, 1))


def kornia():
    from kornia import feature

    yield case("SOSNet", later(feature.SOSNet, pretrained=False), images(32, 1))
    yield case("HyNet", later(feature.HyNet, pretrained=False), images(32, 1))


def ultralytics():
    from ultralytics.nn import tasks

    yield case("YOLOv10n", later(tasks.DetectionModel, "yolov10n.yaml", verbose=False), images(64))
    yield case("Pose", later(tasks.PoseModel, "yolo11n-pose.yaml", verbose=False), images(64))


def zuko():
    from zuko import flows

    yield case("NAF", later(flows.NAF, 3, 4, hidden_features=[8]), randn(3, 4))
    yield case("GF", later(flows.GF, 3))


def snntorch():
    import snntorch as s

    yield case("SLSTM", later(s.SLSTM, 4, 8), randn(3, 4))
    yield case("RLeaky", later(s.RLeaky, 0.9, linear_features=4), rand(3, 4))


def torchfm():
    from torchfm.model import afn, ffm, pnn

    fields, ids = [5, 5, 5, 5], randint(5, (3, 4))
    yield case("AFN", later(afn.AdaptiveFactorizationNetwork, fields, 4, 8, (8,), (0.1,)), ids)
    yield case("FFM", later(ffm.FieldAwareFactorizationMachineModel, fields, 4), ids)
    yield case("PNN", later(pnn.ProductNeuralNetworkModel, fields, 4, (8,), 0.1), ids)


LIBRARIES = (
    *(torchvision, timm, transformers, diffusers, monai, segmentation_models_pytorch),
    *(torch_geometric, vit_pytorch, x_transformers, vector_quantize_pytorch, pythae, spandrel),
    *(kornia, ultralytics, zuko, snntorch, torchfm),
)
