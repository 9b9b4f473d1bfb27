"""Models from further libraries, again new to lint when they were first run."""

from functools import partial as later

import torch
from torch import nn, rand, randint, randn

from benchmarks.sweep import case, images, tokens

LENGTHS = torch.tensor([12, 10, 7])
KEPT = torch.arange(12) < LENGTHS[:, None]


def torchaudio():
    from torchaudio import models

    frames = randn(3, 12, 16)
    yield case("Conformer", later(models.Conformer, 16, 2, 32, 2, 3), frames, LENGTHS)
    yield case("Emformer", later(models.Emformer, 16, 2, 32, 2, 4), frames, LENGTHS)
    yield case("DeepSpeech", later(models.DeepSpeech, 16, 32), frames[:, None])
    sizes = {"enc_num_feats": 16, "msk_num_feats": 8, "msk_num_hidden_feats": 8}
    yield case("TasNet", later(models.ConvTasNet, msk_num_layers=2, **sizes), randn(3, 1, 256))
    sizes = {"n_rnn": 8, "n_fc": 8, "n_freq": 8, "n_hidden": 8, "n_output": 8, "n_res_block": 1}
    vocoder = later(models.WaveRNN, [2, 2], 16, 4, **sizes)
    yield case("WaveRNN", vocoder, randn(3, 1, 16), randn(3, 1, 8, 8))
    spoken = randn(3, 80, 12), LENGTHS
    yield case("Tacotron2", models.Tacotron2, tokens(12), LENGTHS, *spoken)


def vocos():
    from vocos import discriminators, heads, models

    def vocoder():
        return nn.Sequential(models.VocosBackbone(8, 16, 32, 2), heads.ISTFTHead(16, 32, 8))

    yield case("Vocoder", vocoder, randn(3, 8, 12))
    critic = later(discriminators.MultiPeriodDiscriminator, (2,))
    yield case("Critic", critic, randn(3, 400), randn(3, 400))


def nnaudio():
    from nnAudio import features

    mel = later(features.MelSpectrogram, n_fft=64, n_mels=8, hop_length=16, verbose=False)
    yield case("Mel", later(mel, trainable_mel=True, trainable_STFT=True), randn(3, 512))


def pypots():
    from pypots import imputation

    seen = (rand(3, 12, 4) > 0.2).float()
    values = randn(3, 12, 4)
    batch = {"X": values * seen, "missing_mask": seen, "X_ori": values, "indicating_mask": 1 - seen}
    attention = {"n_layers": 2, "d_model": 16, "n_heads": 2, "d_k": 8, "d_v": 8, "d_ffn": 16}
    models = {
        "SAITS": attention,
        "iTransformer": attention,
        "TimesNet": {"n_layers": 1, "top_k": 2, "d_model": 8, "d_ffn": 8, "n_kernels": 2},
        "DLinear": {"moving_avg_window_size": 3, "d_model": 8},
        "FreTS": {"embed_size": 8, "hidden_size": 8},
    }
    for name, sizes in models.items():
        build = later(getattr(imputation, name), 12, 4, verbose=False, **sizes)
        yield case(name, lambda build=build: build().model, batch, calc_criterion=True)


def torchrl():
    from torchrl import modules

    yield case("Dueling", later(modules.DuelingCnnDQNet, 3), images(84))
    yield case("Noisy", later(modules.NoisyLinear, 4, 2), randn(3, 4))
    agents = later(modules.MultiAgentMLP, 4, 2, 5, centralized=False, share_params=False)
    yield case("Agents", agents, randn(3, 5, 4))
    yield case("Mixer", later(modules.QMixer, (6,), 8, 5, "cpu"), randn(3, 5, 1), randn(3, 6))
    yield case("Prior", later(modules.ObsEncoder, 8), images(64))


def pykeen():
    from pykeen import models, triples

    facts = torch.stack([randint(9, (30,)), randint(3, (30,)), randint(9, (30,))], 1)
    graph = triples.CoreTriplesFactory.create(facts, 9, 3)
    for name in ("TransH", "RotatE", "TuckER", "RGCN"):
        build = later(getattr(models, name), triples_factory=graph, random_seed=0)
        yield case(name, build, *facts[:4].T, mode=None)


def torch_frame():
    from torch_frame import nn as f

    columns = randn(3, 5, 16)
    yield case("ExcelFormer", later(f.ExcelFormerConv, 16, 5, 2), columns)
    yield case("Trompt", later(f.TromptConv, 16, 5, 2), columns, randn(3, 2, 16))
    yield case("FT", later(f.FTTransformerConvs, 16), columns)


def unet():
    from unet import UNet2D, UNet3D

    sizes = {"num_encoding_blocks": 3, "out_channels_first_layer": 4, "padding": 1}
    yield case("Flat", later(UNet2D, **sizes), images(16, 1))
    yield case("Volume", later(UNet3D, residual=True, **sizes), rand(3, 1, 8, 8, 8))


def deepinv():
    from deepinv import models

    yield case("DRUNet", later(models.DRUNet, nc=(8,) * 4, nb=1, pretrained=None), images(), 0.1)
    yield case("UNet", later(models.UNet, 3, 3, scales=2), images(16))
    yield case("DnCNN", later(models.DnCNN, depth=4, pretrained=None), images(16), 0.1)
    sizes = {"dim": 8, "num_blocks": (1,) * 4, "num_refinement_blocks": 1, "pretrained": None}
    yield case("Restormer", later(models.Restormer, **sizes), images(16))


def torchsr():
    from torchsr import models

    for name in ("edsr_baseline", "carn_m", "ninasr_b0"):
        yield case(name, later(getattr(models, name), 2), images(16))


def pytorchcv():
    from pytorchcv.model_provider import get_model

    for name in (
        "shakeshakeresnet20_2x16d_cifar10",
        "diaresnet20_cifar10",
        "wrn20_10_1bit_cifar10",
    ):
        yield case(name, later(get_model, name), images())
    yield case("condensenet", later(get_model, "condensenet74_c8_g8"), images(224))
    yield case(
        "bisenet", later(get_model, "bisenet_resnet18_celebamaskhq", in_size=(64, 64)), images(64)
    )
    yield case("openpose", later(get_model, "lwopenpose2d_mobilenet_cmupan_coco"), images(64))


def spikingjelly():
    from spikingjelly.activation_based import layer, neuron

    def spiking(cell):
        return nn.Sequential(layer.Linear(16, 16), cell(), layer.Linear(16, 2))

    yield case("LIF", later(spiking, neuron.LIFNode), 4 * rand(3, 16))
    yield case("Parametric", later(spiking, neuron.ParametricLIFNode), 4 * rand(3, 16))


def s5():
    from s5 import S5Block

    yield case("Block", later(S5Block, 8, 8, False), randn(3, 12, 8))


def rectified_flow_pytorch():
    from rectified_flow_pytorch import RectifiedFlow, Unet

    yield case("Flow", lambda: RectifiedFlow(Unet(8, dim_mults=(1, 2))), images(8))
    yield case(
        "Consistent",
        lambda: RectifiedFlow(Unet(8, dim_mults=(1, 2)), use_consistency=True),
        images(8),
    )


def linear_attention_transformer():
    from linear_attention_transformer import LinearAttentionTransformerLM

    build = later(LinearAttentionTransformerLM, 50, 16, 2, 12, heads=2, local_attn_window_size=4)
    yield case("Encoder", build, tokens(12), input_mask=KEPT)


def product_key_memory():
    from product_key_memory import PKM

    yield case("PKM", later(PKM, 16, num_keys=8, topk=2, dim_head=8), randn(3, 12, 16), KEPT)


def colt5_attention():
    from colt5_attention import ConditionalRoutedFeedForward

    build = later(ConditionalRoutedFeedForward, 16, num_heavy_tokens=4)
    yield case("Routed", build, randn(3, 12, 16), mask=KEPT)


def loralib():
    import loralib

    def adapted():
        model = nn.Sequential(loralib.Embedding(50, 8, r=2), loralib.Linear(8, 4, r=2))
        loralib.mark_only_lora_as_trainable(model)
        return model

    yield case("Adapted", adapted, tokens())


def torchdiffeq():
    from torchdiffeq import odeint, odeint_adjoint

    class Field(nn.Linear):
        def forward(self, time, state):
            return super().forward(state).tanh()

    class Solved(nn.Module):
        def __init__(self, solve):
            super().__init__()
            self.field, self.solve = Field(4, 4), solve

        def forward(self, x):
            return self.solve(self.field, x, torch.tensor([0.0, 1.0]), rtol=1e-3, atol=1e-3)[1]

    yield case("Direct", later(Solved, odeint), randn(3, 4))
    yield case("Adjoint", later(Solved, odeint_adjoint), randn(3, 4))


LIBRARIES = (
    *(torchaudio, vocos, nnaudio, pypots, torchrl, pykeen, torch_frame, unet, deepinv, torchsr),
    *(pytorchcv, spikingjelly, s5, rectified_flow_pytorch, linear_attention_transformer),
    *(product_key_memory, colt5_attention, loralib, torchdiffeq),
)
