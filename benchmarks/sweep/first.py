"""The models that lint was tuned on."""

from functools import partial as later

import torch
from torch import nn, rand, randint, randn

from benchmarks.sweep import case, images, tokens

SMALL = {"dim": 16, "depth": 2, "heads": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 2}


def torchvision():
    from torchvision import models

    yield case("googlenet", later(models.googlenet, init_weights=False), images(64))
    yield case("shufflenet", models.shufflenet_v2_x0_5, images(64))
    boxes = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}] * 3
    detector = later(models.detection.ssdlite320_mobilenet_v3_large, weights_backbone=None)
    yield case("ssdlite", later(detector, num_classes=3), list(images(64)), boxes)
    yield case("ssdlite_in_eval", lambda: detector(num_classes=3).eval(), list(images(64)))
    yield case("raft", models.optical_flow.raft_small, images(128), images(128), num_flow_updates=2)


def timm():
    from timm import create_model

    for name in ("test_vit", "test_efficientnet", "test_nfnet"):
        yield case(name, later(create_model, name, drop_path_rate=0.1), images(160))
    yield case("features", later(create_model, "test_resnet", features_only=True), images(64))
    tiny = {"img_size": 32, "embed_dim": 24, "depth": 2}
    yield case("deit", later(create_model, "deit_tiny_distilled_patch16_224", **tiny), images())


def transformers():
    import transformers as t

    def built(cls, **config):
        return lambda: cls(cls.config_class(**config))

    ids, text = tokens(), LAYERS | {"vocab_size": 50}
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    yield case("ViTMAE", built(t.ViTMAEModel, **vision), images())
    clip = built(t.CLIPModel, text_config=text, vision_config=vision)
    yield case("CLIP", clip, ids, images(), return_loss=True)
    mixtral = built(t.MixtralForCausalLM, num_key_value_heads=2, num_local_experts=4, **text)
    yield case("Mixtral", mixtral, ids, labels=ids)
    yield case("BertQA", built(t.BertForQuestionAnswering, **text), ids)
    sound = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8)}
    sound |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    yield case("Wav2Vec2", built(t.Wav2Vec2ForCTC, **sound, **text), randn(3, 800))


def diffusers():
    import diffusers as d

    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    unet = later(d.UNet2DModel, down_block_types=("DownBlock2D", "AttnDownBlock2D"), **blocks)
    unet = later(unet, up_block_types=("AttnUpBlock2D", "UpBlock2D"))
    yield case("UNet2D", unet, images(16), torch.tensor([1, 5, 9]))
    one = {"block_out_channels": (8,), "norm_num_groups": 4}
    yield case("AutoencoderKL", later(d.AutoencoderKL, **one), images(16), sample_posterior=True)
    yield case("VQModel", later(d.VQModel, **one), images(16))
    dit = later(d.DiTTransformer2DModel, 2, 8, num_layers=2, sample_size=8, norm_num_groups=4)
    yield case("DiT", dit, images(8, 4), torch.tensor([1, 5, 9]), torch.tensor([0, 1, 2]))


def monai():
    from monai.networks import nets

    volume = rand(3, 1, 16, 16, 16)
    yield case("UNet", later(nets.UNet, 3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1), volume)
    yield case("SegResNetVAE", later(nets.SegResNetVAE, (16, 16, 16)), volume)
    yield case("ViT", later(nets.ViT, 1, 16, 8, 24, 32, 2, 2, classification=True), volume)
    yield case(
        "VarAutoEncoder",
        later(nets.VarAutoEncoder, 2, (1, 16, 16), 1, 4, (4, 8), (2, 2)),
        images(16, 1),
    )
    dyn = later(nets.DynUNet, 2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[4] * 4)
    yield case("DynUNet", later(dyn, deep_supervision=True), images(32, 1))


def segmentation_models_pytorch():
    import segmentation_models_pytorch as smp

    encoder = {"encoder_name": "timm-tf_efficientnet_lite0", "encoder_weights": None}
    yield case("Unet", later(smp.Unet, "mobilenet_v2", encoder_weights=None), images(64))
    yield case("PSPNet", later(smp.PSPNet, "mobilenet_v2", encoder_weights=None), images(64))
    yield case("FPN", later(smp.FPN, **encoder), images(64))


def torch_geometric():
    from torch_geometric import nn as g

    nodes, edges = randn(10, 4), randint(10, (2, 30))
    yield case("GCN", later(g.GCN, 4, 8, 2, dropout=0.1), nodes, edges)
    yield case("GAT", later(g.GAT, 4, 8, 2, heads=2, norm="batch_norm"), nodes, edges)
    yield case("TransformerConv", later(g.TransformerConv, 4, 8, root_weight=False), nodes, edges)
    yield case("GAE", lambda: g.GAE(g.GCNConv(4, 8)), nodes, edges)
    yield case(
        "DeepGraphInfomax",
        lambda: g.DeepGraphInfomax(
            8, g.GCNConv(4, 8), lambda z, *_: z.mean(0), lambda x, e: (x[torch.randperm(len(x))], e)
        ),
        nodes,
        edges,
    )


def stable_baselines3():
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3 import dqn, ppo, sac, td3

    state, moves, seen = Box(-1, 1, (4,)), Box(-1, 1, (2,)), randn(3, 4)
    for method, actions in ((ppo, moves), (dqn, Discrete(3)), (sac, moves), (td3, moves)):
        policy = later(method.MlpPolicy, state, actions, lambda _: 1e-3, net_arch=[16])
        yield case(method.__name__.rpartition(".")[2], policy, seen)


def x_transformers():
    import x_transformers as x

    def language(**how):
        return x.TransformerWrapper(
            num_tokens=50, max_seq_len=16, attn_layers=x.Decoder(**SMALL, **how)
        )

    yield case("Decoder", later(language, rotary_pos_emb=True, attn_dropout=0.1), tokens())
    yield case(
        "Autoregressive", lambda: x.AutoregressiveWrapper(language(), mask_prob=0.2), tokens()
    )
    yield case("LayerDrop", later(language, layer_dropout=0.3), tokens())


def vit_pytorch():
    from vit_pytorch import Dino, SimpleViT, ViT
    from vit_pytorch.cct import CCT

    sizes = {"image_size": 32, "patch_size": 8, "num_classes": 4, "mlp_dim": 32, **SMALL}
    yield case("SimpleViT", later(SimpleViT, **sizes), images())
    yield case("MeanPooled", later(ViT, pool="mean", **sizes), images())
    yield case("Dino", lambda: Dino(ViT(**sizes), 32, "to_latent", 16, 32), images())
    yield case("CCT", later(CCT, 32, 16, num_layers=2, num_heads=2, num_classes=4), images())


def vector_quantize_pytorch():
    import vector_quantize_pytorch as v

    x = randn(3, 20, 8)
    yield case("KMeans", later(v.VectorQuantize, 8, 16, codebook_dim=4, kmeans_init=True), x)
    yield case("ResidualVQ", later(v.ResidualVQ, dim=8, num_quantizers=2, codebook_size=16), x)
    yield case("FSQ", later(v.FSQ, [4, 4], dim=8), x)
    yield case("LFQ", later(v.LFQ, dim=8, codebook_size=16), x)


def denoising_diffusion_pytorch():
    import denoising_diffusion_pytorch as d

    unet = later(d.Unet, 8, dim_mults=(1, 2))
    yield case("Gaussian", lambda: d.GaussianDiffusion(unet(), image_size=16), images(16))
    yield case(
        "Elucidated",
        lambda: d.ElucidatedDiffusion(unet(random_fourier_features=True), image_size=16),
        images(16),
    )


def kornia():
    from kornia import augmentation, feature

    yield case("HardNet", later(feature.HardNet, pretrained=False), images(32, 1))
    yield case("KeyNet", later(feature.KeyNet, pretrained=False), images(32, 1))
    yield case("ColorJiggle", later(augmentation.ColorJiggle, 0.1, 0.1, 0.1, 0.1), images())


def open_clip():
    from open_clip import CLIP

    vision = {"layers": 2, "width": 16, "head_width": 8, "patch_size": 8, "image_size": 32}
    text = {"context_length": 8, "vocab_size": 50, "width": 16, "heads": 2, "layers": 2}
    yield case("CLIP", later(CLIP, 8, vision, text), images(), tokens())
    yield case("ImagesOnly", later(CLIP, 8, vision, text), images())


def zuko():
    from zuko import flows, mixtures

    yield case("NSF", later(flows.NSF, 3, 4, hidden_features=[16]), randn(3, 4))
    yield case("GMM", later(mixtures.GMM, 3, 4), randn(3, 4))


def normflows():
    import normflows as n

    def flow():
        coupling = n.flows.AffineCouplingBlock(n.nets.MLP([2, 8, 4]))
        return n.NormalizingFlow(n.distributions.DiagGaussian(4), [coupling, n.flows.ActNorm(4)])

    yield case("RealNVP", flow, randn(6, 4))


def tab_transformer_pytorch():
    from tab_transformer_pytorch import FTTransformer

    build = later(FTTransformer, categories=(5, 5), num_continuous=4, **SMALL)
    yield case("FTTransformer", build, randint(5, (3, 2)), randn(3, 4))


def snntorch():
    import snntorch as s

    def spiking():
        last = s.Leaky(0.9, init_hidden=True, output=True, learn_beta=True)
        return nn.Sequential(nn.Linear(4, 8), s.Leaky(0.9, init_hidden=True), nn.Linear(8, 2), last)

    yield case("Leaky", spiking, randn(3, 4))


def ncps():
    from ncps import wirings
    from ncps.torch import LTC, CfC

    yield case("LTC", lambda: LTC(4, wirings.AutoNCP(8, 2)), randn(3, 5, 4))
    yield case("CfC", later(CfC, 4, 8), randn(3, 5, 4))


def byol_pytorch():
    from byol_pytorch import BYOL

    def learner():
        net = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
        )
        return BYOL(net, 32, projection_size=8, projection_hidden_size=16)

    yield case("BYOL", learner, images())


def ultralytics():
    from ultralytics.nn.tasks import DetectionModel

    yield case("YOLOv8n", later(DetectionModel, "yolov8n.yaml", nc=2, verbose=False), images(64))


def pythae():
    from pythae import models

    batch = {"data": images(8, 1)}
    yield case("VAE", lambda: models.VAE(models.VAEConfig(input_dim=(1, 8, 8))), batch)
    yield case("VQVAE", lambda: models.VQVAE(models.VQVAEConfig(input_dim=(1, 8, 8))), batch)


LIBRARIES = (
    *(torchvision, timm, transformers, diffusers, monai, segmentation_models_pytorch),
    *(torch_geometric, stable_baselines3, x_transformers, vit_pytorch, vector_quantize_pytorch),
    *(denoising_diffusion_pytorch, kornia, open_clip, zuko, normflows, tab_transformer_pytorch),
    *(snntorch, ncps, byol_pytorch, ultralytics, pythae),
)
