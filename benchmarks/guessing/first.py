"""Models that the guesser was first measured on, and then tuned on."""

from functools import partial as later

import torch
from torch import rand, randint, randn

from benchmarks.sweep import case, images, tokens

SMALL = {"dim": 16, "depth": 2, "heads": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2}
STEPS = torch.tensor([1, 5, 9])


def built(cls, **config):
    return lambda: cls(cls.config_class(**config))


def torchvision():
    from torchvision import models, ops

    boxes = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}] * 3
    small = {"weights_backbone": None, "num_classes": 3, "min_size": 64, "max_size": 64}
    rcnn = later(models.detection.fasterrcnn_mobilenet_v3_large_320_fpn, **small)
    yield case("FasterRCNN", rcnn, list(images(64)), boxes)
    levels = {"a": images(16, 4), "b": images(8, 8)}
    yield case("FPN", later(ops.FeaturePyramidNetwork, [4, 8], 4), levels)
    yield case("DeformConv", later(ops.DeformConv2d, 3, 4, 3), images(10), images(8, 18))


def transformers():
    import transformers as t

    ids, text = tokens(), LAYERS | {"vocab_size": 50}
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    yield case("Vilt", built(t.ViltModel, **text | vision), ids, pixel_values=images())
    blip = built(t.BlipForConditionalGeneration, text_config=text, vision_config=vision)
    yield case("Blip", blip, images(), ids)
    yield case(
        "LayoutLMv3",
        built(
            t.LayoutLMv3Model,
            **text | {"hidden_size": 24},
            coordinate_size=4,
            shape_size=4,
            input_size=32,
        ),
        ids,
        bbox=torch.zeros(3, 8, 4).long(),
        pixel_values=images(),
    )
    series = {
        "prediction_length": 4,
        "context_length": 8,
        "lags_sequence": [1, 2],
        "num_time_features": 1,
        "d_model": 16,
    }
    past = randn(3, 10), randn(3, 10, 1), torch.ones(3, 10)
    yield case(
        "Informer",
        built(t.InformerForPrediction, **series),
        *past,
        future_values=randn(3, 4),
        future_time_features=randn(3, 4, 1),
    )
    decision = built(t.DecisionTransformerModel, state_dim=5, act_dim=3, hidden_size=16, n_layer=1)
    yield case(
        "Decision", decision, randn(3, 6, 5), randn(3, 6, 3), None, randn(3, 6, 1), tokens(6)
    )
    yield case(
        "OwlViT",
        built(
            t.OwlViTForObjectDetection, text_config=text, vision_config=vision, projection_dim=16
        ),
        ids,
        images(),
    )
    yield case(
        "Lxmert",
        built(t.LxmertModel, **text, l_layers=1, x_layers=1, r_layers=1, visual_feat_dim=12),
        ids,
        randn(3, 5, 12),
        rand(3, 5, 4),
    )


def diffusers():
    import diffusers as d

    flux = later(d.FluxTransformer2DModel, 1, 4, None, 1, 1, 16, 2, 12, 10, False, (4, 4, 8))
    yield case(
        "Flux",
        flux,
        randn(3, 16, 4),
        randn(3, 5, 12),
        randn(3, 10),
        rand(3),
        rand(16, 3),
        rand(5, 3),
    )
    pixart = later(
        d.PixArtTransformer2DModel,
        2,
        8,
        num_layers=1,
        cross_attention_dim=16,
        sample_size=8,
        caption_channels=12,
    )
    yield case("PixArt", pixart, images(8, 4), randn(3, 5, 12), STEPS)
    yield case("Adapter", later(d.T2IAdapter, 3, [8, 8], 1, 2), images(16))
    yield case("Oobleck", later(d.AutoencoderOobleck, 8, [2, 4], [1, 2], 8, 4), randn(3, 2, 64))


def monai():
    from monai.networks import nets

    yield case(
        "SwinUNETR", later(nets.SwinUNETR, 1, 2, feature_size=12, spatial_dims=2), images(64, 1)
    )
    unet = later(nets.DiffusionModelUNet, 2, 1, 1, 1, (8, 8), (False, True), 4, num_head_channels=4)
    yield case(
        "Diffusion",
        later(unet, with_conditioning=True, cross_attention_dim=6),
        images(16, 1),
        STEPS,
        randn(3, 2, 6),
    )
    yield case(
        "VoxelMorph",
        later(
            nets.VoxelMorph,
            spatial_dims=2,
            backbone=nets.VoxelMorphUNet(2, 2, 8, (8, 8, 8, 8), (8,)),
        ),
        images(16, 1),
        images(16, 1),
    )
    yield case(
        "SPADE",
        later(
            nets.SPADEAutoencoderKL,
            2,
            5,
            num_res_blocks=1,
            channels=(8, 8),
            attention_levels=(False, False),
            norm_num_groups=4,
        ),
        images(16, 1),
        images(16, 5),
    )


def torch_geometric():
    from torch_geometric import nn as g

    nodes, edges = randn(10, 4), randint(10, (2, 30))
    yield case(
        "AttentiveFP",
        later(g.AttentiveFP, 4, 8, 2, 3, 2, 2),
        nodes,
        edges,
        randn(30, 3),
        torch.zeros(10).long(),
    )
    yield case("RGCN", later(g.RGCNConv, 4, 8, 3), nodes, edges, randint(3, (30,)))
    yield case("DenseSAGE", later(g.DenseSAGEConv, 4, 8), randn(3, 6, 4), rand(3, 6, 6))
    yield case("GCN2", later(g.GCN2Conv, 4, 0.1), nodes, nodes, edges)


def kornia():
    from kornia import feature

    yield case(
        "LoFTR",
        lambda: feature.LoFTR(pretrained=None).eval(),
        {"image0": images(64, 1), "image1": images(64, 1)},
    )
    yield case("DISK", feature.DISK, images(32))
    yield case(
        "AffNet",
        later(feature.LAFAffNetShapeEstimator, False),
        torch.tensor([[8.0, 0, 16], [0, 8, 16]]).expand(3, 2, 2, 3),
        images(32, 1),
    )


def vit_pytorch():
    from vit_pytorch import cross_vit, max_vit

    yield case(
        "MaxViT",
        later(max_vit.MaxViT, num_classes=4, dim=8, dim_head=4, depth=(1, 1), window_size=7),
        images(56),
    )
    yield case(
        "CrossViT",
        later(cross_vit.CrossViT, image_size=48, num_classes=4, sm_dim=8, lg_dim=16, depth=1),
        images(48),
    )


def torchaudio():
    from torchaudio import models as m

    full = torch.tensor([20] * 3)
    yield case("Conformer", later(m.Conformer, 8, 2, 16, 1, 3), randn(3, 20, 8), full)
    yield case("ConvTasNet", later(m.ConvTasNet, 2, 16, 16, 3, 8, 8, 2, 1), randn(3, 1, 800))
    yield case("DeepSpeech", later(m.DeepSpeech, 12, 16, 5), randn(3, 1, 20, 12))
    yield case(
        "WaveRNN",
        later(m.WaveRNN, [2, 2], 8, 4, 1, 8, 8, 5, 6, 8, 8),
        randn(3, 1, 24),
        randn(3, 1, 6, 10),
    )
    tacotron = later(
        m.Tacotron2,
        n_mels=6,
        symbol_embedding_dim=8,
        encoder_embedding_dim=8,
        decoder_rnn_dim=8,
        attention_rnn_dim=8,
        postnet_embedding_dim=8,
    )
    yield case("Tacotron2", tacotron, tokens(20), full, randn(3, 6, 20), full)


def whisper():
    from whisper.model import ModelDimensions, Whisper

    yield case(
        "Whisper",
        later(Whisper, ModelDimensions(80, 50, 16, 2, 1, 50, 16, 16, 2, 1)),
        randn(3, 80, 100),
        tokens(),
    )


def segment_anything():
    from segment_anything import modeling as m

    yield case(
        "Encoder", later(m.ImageEncoderViT, 64, 8, embed_dim=16, depth=1, num_heads=2), images(64)
    )
    two_way = m.TwoWayTransformer(1, 16, 2, 32)
    decoder = later(m.MaskDecoder, transformer_dim=16, transformer=two_way)
    yield case(
        "Decoder",
        decoder,
        randn(1, 16, 4, 4),
        randn(1, 16, 4, 4),
        randn(3, 2, 16),
        randn(3, 16, 4, 4),
        True,
    )


def demucs():
    from demucs import demucs, hdemucs

    yield case("Demucs", later(demucs.Demucs, ["a", "b"], channels=8, depth=3), randn(3, 2, 4000))
    yield case(
        "HDemucs",
        later(hdemucs.HDemucs, ["a", "b"], channels=8, depth=3, nfft=256),
        randn(3, 2, 4000),
    )


def openunmix():
    from openunmix.model import OpenUnmix

    yield case("OpenUnmix", later(OpenUnmix, 33, 2, 16, 1), rand(3, 2, 33, 10))


def speechbrain():
    from speechbrain.lobes.models import CRDNN, ECAPA_TDNN

    yield case(
        "ECAPA", later(ECAPA_TDNN.ECAPA_TDNN, 20, channels=[16] * 4 + [48]), randn(3, 50, 20)
    )
    yield case(
        "CRDNN",
        later(
            CRDNN.CRDNN,
            input_size=20,
            cnn_channels=[4, 4],
            rnn_neurons=8,
            dnn_neurons=8,
            rnn_layers=1,
        ),
        randn(3, 50, 20),
    )


def tabm():
    from tabm import TabM

    yield case(
        "TabM",
        later(TabM.make, n_num_features=5, cat_cardinalities=[3, 4], d_out=1, d_block=8, k=4),
        randn(3, 5),
        randint(3, (3, 2)),
    )


def slot_attention():
    from slot_attention import SlotAttention

    yield case("Slots", later(SlotAttention, 4, 8), randn(3, 10, 8))


def mlp_mixer_pytorch():
    from mlp_mixer_pytorch import MLPMixer

    yield case(
        "Mixer",
        later(MLPMixer, image_size=48, channels=3, patch_size=8, dim=16, depth=1, num_classes=4),
        images(48),
    )


def stable_baselines3():
    from gymnasium.spaces import Box, Dict, Discrete
    from stable_baselines3 import ppo

    screen, state = Box(0, 255, (4, 40, 40), "uint8"), Box(-1, 1, (4,))
    yield case("Cnn", later(ppo.CnnPolicy, screen, Discrete(3), lambda _: 1e-3), images(40, 4))
    both = later(
        ppo.MultiInputPolicy, Dict(screen=screen, state=state), Discrete(3), lambda _: 1e-3
    )
    yield case("MultiInput", both, {"screen": images(40, 4), "state": randn(3, 4)})
    yield case(
        "Discrete", later(ppo.MlpPolicy, Discrete(7), Discrete(3), lambda _: 1e-3), randint(7, (3,))
    )


def pytorchvideo():
    from pytorchvideo.models import slowfast

    yield case(
        "SlowFast",
        later(
            slowfast.create_slowfast, model_depth=18, head_pool_kernel_sizes=((8, 2, 2), (32, 2, 2))
        ),
        [rand(2, 3, 8, 64, 64), rand(2, 3, 32, 64, 64)],
    )


def denoising_diffusion_pytorch():
    import denoising_diffusion_pytorch as d
    from denoising_diffusion_pytorch import classifier_free_guidance as c

    yield case(
        "Gaussian1D",
        lambda: d.GaussianDiffusion1D(d.Unet1D(8, dim_mults=(1, 2), channels=5), seq_length=24),
        rand(3, 5, 24),
    )
    guided = later(c.Unet, 8, 4, dim_mults=(1, 2))
    yield case(
        "Guided",
        lambda: c.GaussianDiffusion(guided(), image_size=16),
        images(16),
        classes=randint(4, (3,)),
    )
    yield case(
        "Karras",
        later(
            d.KarrasUnet,
            image_size=16,
            dim=16,
            dim_max=32,
            num_classes=4,
            num_downsamples=1,
            num_blocks_per_stage=1,
        ),
        images(16, 4),
        rand(3),
        class_labels=randint(4, (3,)),
    )


def gluonts():
    from gluonts.torch.model import d_linear

    past = randn(3, 20), torch.ones(3, 20)
    yield case("DLinear", later(d_linear.DLinearModel, 4, 20, 8), *past)


def xlstm():
    import xlstm as x

    config = x.xLSTMLMModelConfig(
        mlstm_block=x.mLSTMBlockConfig(),
        context_length=8,
        num_blocks=1,
        embedding_dim=16,
        vocab_size=50,
    )
    yield case("LM", later(x.xLSTMLMModel, config), tokens())


LIBRARIES = (
    *(torchvision, transformers, diffusers, monai, torch_geometric, kornia, vit_pytorch),
    *(torchaudio, whisper, segment_anything, demucs, openunmix, speechbrain, tabm),
    *(slot_attention, mlp_mixer_pytorch, stable_baselines3, pytorchvideo),
    *(denoising_diffusion_pytorch, gluonts, xlstm),
)
