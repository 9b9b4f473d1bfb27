"""More models that lint was tuned on, from other libraries than the first batch's."""

from functools import partial as later

import torch
from torch import nn, rand, randint, randn

from benchmarks.sweep import case, images, tokens

SMALL = {"dim": 16, "depth": 2, "heads": 2}


def gpytorch():
    import gpytorch as g

    class Sparse(g.models.ApproximateGP):
        def __init__(self):
            weights = g.variational.CholeskyVariationalDistribution(5)
            super().__init__(g.variational.VariationalStrategy(self, randn(5, 2), weights))
            self.mean, self.kernel = g.means.ConstantMean(), g.kernels.RBFKernel()

        def forward(self, x):
            return g.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    yield case("SparseGP", Sparse, randn(6, 2))
    yield case("Kernel", lambda: g.kernels.ScaleKernel(g.kernels.MaternKernel()), randn(3, 6, 2))


def pytorch_tabnet():
    from pytorch_tabnet import tab_network as t

    groups = {"group_attention_matrix": torch.eye(6)}
    yield case("TabNet", later(t.TabNet, 6, 2, **groups), randn(8, 6))
    yield case("Pretraining", later(t.TabNetPretraining, 6, **groups), randn(8, 6))


def rtdl_revisiting_models():
    import rtdl_revisiting_models as r

    sizes = {"n_blocks": 2, "d_block": 8, "d_hidden_multiplier": 2, "dropout1": 0.1, "dropout2": 0}
    yield case("ResNet", later(r.ResNet, d_in=4, d_out=1, **sizes), randn(3, 4))
    build = later(r.FTTransformer, n_cont_features=4, cat_cardinalities=[5, 5], d_out=1)
    yield case(
        "FT", later(build, **r.FTTransformer.get_default_kwargs(1)), randn(3, 4), randint(5, (3, 2))
    )


def lightly():
    from lightly.models import modules

    yield case("DINOHead", later(modules.DINOProjectionHead, 8, 8, 4, 16), randn(3, 8))
    yield case("Prototypes", later(modules.SwaVPrototypes, 8, [4, 6]), randn(3, 8))


def e3nn():
    from e3nn import nn as e
    from e3nn import o3

    product = later(o3.FullyConnectedTensorProduct, "2x0e+1x1o", "1x1o", "2x0e+1x1o")
    yield case("TensorProduct", product, randn(4, 5), randn(4, 3))
    yield case("BatchNorm", later(e.BatchNorm, "2x0e+1x1o"), randn(4, 5))


def egnn_pytorch():
    from egnn_pytorch import EGNN, EGNN_Network

    yield case("EGNN", later(EGNN, dim=8), randn(3, 6, 8), randn(3, 6, 3))
    network = later(EGNN_Network, num_tokens=50, dim=8, depth=2, num_nearest_neighbors=3)
    yield case("Network", network, tokens(6), randn(3, 6, 3))


def neuralop():
    from neuralop.models import FNO, TFNO

    for cls in (FNO, TFNO):
        build = later(cls, n_modes=(4, 4), in_channels=3, out_channels=1, hidden_channels=8)
        yield case(cls.__name__, build, images(16))


def pytorch_tcn():
    from pytorch_tcn import TCN

    yield case("TCN", later(TCN, 4, [8, 8]), randn(3, 4, 20))
    yield case("Skips", later(TCN, 4, [8, 8], use_skip_connections=True), randn(3, 4, 20))


def efficientnet_pytorch():
    from efficientnet_pytorch import EfficientNet

    build = later(EfficientNet.from_name, "efficientnet-b0", image_size=64)
    yield case("B0", build, images(64))
    yield case("NoTop", later(build, include_top=False), images(64))


def spandrel():
    from spandrel.architectures import ESRGAN, SPAN, NAFNet, SwinIR

    yield case("ESRGAN", later(ESRGAN.ESRGAN, num_filters=8, num_blocks=1), images(8))
    swin = later(SwinIR.SwinIR, img_size=16, embed_dim=12, depths=[2], num_heads=[2], window_size=4)
    yield case("SwinIR", swin, images(16))
    yield case("SPAN", later(SPAN.SPAN, num_in_ch=3, num_out_ch=3, feature_channels=8), images(8))
    yield case(
        "NAFNet", later(NAFNet.NAFNet, width=8, enc_blk_nums=[1], dec_blk_nums=[1]), images(8)
    )


def conformer():
    from conformer import Conformer

    yield case("Conformer", later(Conformer, conv_kernel_size=3, **SMALL), randn(3, 10, 16))


def snac():
    from snac import SNAC

    sizes = {"encoder_dim": 8, "encoder_rates": [2, 2], "decoder_dim": 16, "decoder_rates": [2, 2]}
    yield case(
        "SNAC",
        later(SNAC, attn_window_size=None, codebook_size=16, vq_strides=[2, 1], **sizes),
        randn(3, 1, 64),
    )


def perceiver_pytorch():
    from perceiver_pytorch import Perceiver, PerceiverIO

    sizes = {"depth": 2, "num_latents": 4, "latent_dim": 8}
    yield case(
        "Perceiver", later(Perceiver, num_freq_bands=2, max_freq=4.0, **sizes), rand(3, 8, 8, 3)
    )
    io = later(PerceiverIO, dim=8, queries_dim=8, logits_dim=4, **sizes)
    yield case("IO", io, randn(3, 6, 8), queries=randn(3, 2, 8))
    yield case("NoQueries", io, randn(3, 6, 8))


def performer_pytorch():
    from performer_pytorch import PerformerLM

    build = later(PerformerLM, num_tokens=50, max_seq_len=16, dim_head=8, **SMALL)
    yield case("LM", build, tokens())
    yield case("Reversible", later(build, reversible=True), tokens())


def linformer():
    from linformer import LinformerLM

    yield case("LM", later(LinformerLM, num_tokens=50, seq_len=8, k=4, **SMALL), tokens())


def mambapy():
    from mambapy.mamba import Mamba, MambaConfig

    yield case("Mamba", lambda: Mamba(MambaConfig(d_model=8, n_layers=2)), randn(3, 8, 8))


def coca_pytorch():
    from coca_pytorch import CoCa

    build = later(CoCa, dim=16, num_tokens=50, unimodal_depth=1, multimodal_depth=1, image_dim=16)
    given = {"text": tokens(), "image_tokens": randn(3, 4, 16)}
    yield case("Loss", build, return_loss=True, **given)
    yield case("Logits", build, **given)


def x_clip():
    from x_clip import CLIP

    text = {"dim_text": 16, "num_text_tokens": 50, "text_enc_depth": 1, "text_seq_len": 8}
    visual = {
        "dim_image": 16,
        "visual_enc_depth": 1,
        "visual_image_size": 32,
        "visual_patch_size": 8,
    }
    yield case(
        "CLIP", later(CLIP, dim_latent=8, **text, **visual), tokens(), images(), return_loss=True
    )


def timesformer_pytorch():
    from timesformer_pytorch import TimeSformer

    build = later(TimeSformer, num_frames=2, num_classes=4, image_size=16, patch_size=8, **SMALL)
    yield case("TimeSformer", build, rand(3, 2, 3, 16, 16))


def pytorchvideo():
    from pytorchvideo.models.x3d import create_x3d

    yield case(
        "X3D",
        later(create_x3d, input_clip_length=4, input_crop_size=32, depth_factor=0.5),
        rand(3, 3, 4, 32, 32),
    )


def facenet_pytorch():
    from facenet_pytorch import ONet, PNet

    yield case("PNet", later(PNet, pretrained=False), images(24))
    yield case("ONet", later(ONet, pretrained=False), images(48))


def itransformer():
    from iTransformer import iTransformer

    build = later(iTransformer, num_variates=4, lookback_len=12, pred_length=(3, 6), **SMALL)
    yield case("Forecast", build, randn(3, 12, 4))
    yield case("Normalised", later(build, use_reversible_instance_norm=True), randn(3, 12, 4))


def torchfm():
    from torchfm.model import afi, afm, dcn, dfm, xdfm

    fields, ids = [5, 5, 5, 5], randint(5, (3, 4))
    yield case("DeepFM", later(dfm.DeepFactorizationMachineModel, fields, 4, (8,), 0.1), ids)
    yield case(
        "AFM", later(afm.AttentionalFactorizationMachineModel, fields, 4, 4, (0.2, 0.2)), ids
    )
    yield case("DCN", later(dcn.DeepCrossNetworkModel, fields, 4, 2, (8,), 0.1), ids)
    yield case(
        "XDeepFM",
        later(xdfm.ExtremeDeepFactorizationMachineModel, fields, 4, (8,), 0.1, (4, 4)),
        ids,
    )
    yield case(
        "AutoInt",
        later(afi.AutomaticFeatureInteractionModel, fields, 4, 8, 2, 2, (8,), (0.1, 0.1)),
        ids,
    )


def torch_rechub():
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models import matching, multi_task, ranking

    def sparse(*names):
        return [SparseFeature(name, 5, 4) for name in names]

    batch, mlp = {"a": randint(5, (3,)), "b": randint(5, (3,)), "c": randn(3)}, {"dims": [8]}
    yield case(
        "WideDeep", lambda: ranking.WideDeep([DenseFeature("c")], sparse("a", "b"), mlp), batch
    )
    yield case("DSSM", lambda: matching.DSSM(sparse("a"), sparse("b"), mlp, mlp), batch)
    tasks = ["classification"] * 2
    yield case("MMOE", lambda: multi_task.MMOE(sparse("a", "b"), tasks, 2, mlp, [mlp] * 2), batch)


def nflows():
    from nflows import transforms as t

    yield case("MAF", later(t.MaskedAffineAutoregressiveTransform, 4, 8), randn(6, 4))
    glow = later(t.CompositeTransform, [t.ActNorm(4), t.LULinear(4), t.BatchNorm(4)])
    yield case("Glow", glow, randn(6, 4))


def sb3_contrib():
    from gymnasium.spaces import Box, Discrete
    from sb3_contrib import crossq, qrdqn, tqc

    state, moves = Box(-1, 1, (4,)), Box(-1, 1, (2,))
    for method, actions in ((qrdqn, Discrete(3)), (tqc, moves), (crossq, moves)):
        policy = later(method.MlpPolicy, state, actions, lambda _: 1e-3, net_arch=[16])
        yield case(method.__name__.rpartition(".")[2], policy, randn(3, 4))


def dynamic_network_architectures():
    from dynamic_network_architectures.architectures import unet

    sizes = 1, 3, (4, 8, 8), nn.Conv2d, 3, (1, 2, 2), 1, 2, 1
    parts = {"norm_op": nn.InstanceNorm2d, "nonlin": nn.LeakyReLU}
    yield case("Plain", later(unet.PlainConvUNet, *sizes, **parts), images(16, 1))
    residual = later(unet.ResidualEncoderUNet, *sizes, deep_supervision=True, **parts)
    yield case("Residual", residual, images(16, 1))


def peft():
    import peft as p
    from transformers import OPTConfig, OPTForCausalLM

    def adapted(config):
        sizes = {"hidden_size": 16, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        return p.get_peft_model(OPTForCausalLM(OPTConfig(vocab_size=50, **sizes)), config)

    ids, task = tokens(), {"task_type": "CAUSAL_LM"}
    configs = {
        "IA3": p.IA3Config(**task),
        "AdaLoRA": p.AdaLoraConfig(total_step=10, **task),
        "Prefix": p.PrefixTuningConfig(num_virtual_tokens=2, **task),
        "VeRA": p.VeraConfig(r=4, **task),
    }
    for name, config in configs.items():
        yield case(name, later(adapted, config), input_ids=ids, labels=ids)


def lightning():
    from lightning.pytorch.demos import LightningLSTM, LightningTransformer, boring_classes

    ids = tokens()
    yield case("Boring", boring_classes.BoringModel, randn(3, 32))
    yield case("Transformer", later(LightningTransformer, 50), ids, ids)
    yield case("LSTM", lambda: LightningLSTM(50).model, ids, (randn(4, 3, 512), randn(4, 3, 512)))


LIBRARIES = (
    *(gpytorch, pytorch_tabnet, rtdl_revisiting_models, lightly, e3nn, egnn_pytorch, neuralop),
    *(pytorch_tcn, efficientnet_pytorch, spandrel, conformer, snac, perceiver_pytorch),
    *(performer_pytorch, linformer, mambapy, coca_pytorch, x_clip, timesformer_pytorch),
    *(pytorchvideo, facenet_pytorch, itransformer, torchfm, torch_rechub, nflows, sb3_contrib),
    *(dynamic_network_architectures, peft, lightning),
)
