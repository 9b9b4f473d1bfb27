"""Models from libraries that the first two batches do not have."""

from functools import partial as later

import torch
from torch import nn, rand, randint, randn

from benchmarks.sweep import case, images, tokens


def speechbrain():
    from speechbrain.lobes.models import CRDNN, ECAPA_TDNN, Xvector, conv_tasnet, dual_path
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
    from speechbrain.lobes.models.transformer.TransformerLM import TransformerLM

    frames, lengths = randn(3, 40, 12), torch.tensor([1.0, 0.8, 0.6])
    sizes = {"channels": [16, 16, 16, 16, 48], "attention_channels": 8, "se_channels": 8}
    yield case("ECAPA", later(ECAPA_TDNN.ECAPA_TDNN, 12, **sizes), frames, lengths)
    yield case("Xvector", later(Xvector.Xvector, in_channels=12), frames)
    sizes = {"cnn_channels": [4, 4], "rnn_layers": 1, "rnn_neurons": 8, "dnn_neurons": 8}
    yield case("CRDNN", later(CRDNN.CRDNN, input_size=12, **sizes), frames)
    yield case("TasNet", later(conv_tasnet.MaskNet, 12, 8, 8, 3, 2, 1, 2), frames.mT)
    sizes = {"encoder_out_nchannels": 16, "masknet_chunksize": 10, "masknet_numlayers": 1}
    sizes |= {f"{side}_numlayers": 1 for side in ("intra", "inter")}
    yield case("Sepformer", later(dual_path.SepformerWrapper, **sizes), randn(3, 400))
    sizes = {"d_model": 16, "nhead": 2, "num_encoder_layers": 1, "d_ffn": 32}
    asr = later(TransformerASR, 50, 12, num_decoder_layers=1, causal=False, **sizes)
    yield case("ASR", asr, frames, tokens(), lengths)
    yield case("LM", later(TransformerLM, 50, **sizes), tokens())


def encodec():
    from encodec import EncodecModel, modules, msstftd

    yield case("Codec", later(EncodecModel.encodec_model_24khz, False), randn(3, 1, 1280))
    yield case("Encoder", later(modules.SEANetEncoder, n_filters=4), randn(3, 1, 1280))
    yield case("Critic", later(msstftd.MultiScaleSTFTDiscriminator, 4), randn(3, 1, 4096))


def demucs():
    from demucs import demucs, hdemucs, htdemucs

    stems, sound = ["voice", "rest"], randn(3, 2, 8192)
    yield case("Demucs", later(demucs.Demucs, stems, channels=8, depth=3), sound)
    yield case("Hybrid", later(hdemucs.HDemucs, stems, channels=8), sound)
    sizes = {"channels": 8, "t_layers": 2, "use_train_segment": False}
    yield case("Transformer", later(htdemucs.HTDemucs, stems, **sizes), sound)


def openunmix():
    from openunmix.model import OpenUnmix

    yield case("OpenUnmix", later(OpenUnmix, 33, hidden_size=16), rand(3, 2, 33, 10))


def neuralforecast():
    from neuralforecast import models

    window = {"insample_y": randn(3, 24, 1), "insample_mask": torch.ones(3, 24, 1)}
    window |= dict.fromkeys(("futr_exog", "hist_exog", "stat_exog"))
    for name in ("NBEATS", "NHITS", "TFT", "PatchTST", "Autoformer", "Informer", "TiDE", "TCN"):
        yield case(name, later(getattr(models, name), h=6, input_size=24), window)


def braindecode():
    from braindecode import models

    names = "EEGNet", "Deep4Net", "EEGConformer", "ATCNet", "EEGITNet", "TIDNet"
    for name in names:
        build = later(getattr(models, name), n_chans=4, n_outputs=2, n_times=1200, sfreq=200)
        yield case(name, build, randn(3, 4, 1200))


def tianshou():
    from tianshou.utils.net import common, continuous, discrete

    body, seen = later(common.Net, 4, hidden_sizes=[16]), randn(3, 4)
    yield case("Dueling", later(body, 2, dueling_param=({}, {})), seen)
    yield case("Gaussian", lambda: continuous.ActorProb(body(), [2]), seen)
    yield case("Quantiles", lambda: discrete.ImplicitQuantileNetwork(body(), [2]), seen, 8)
    yield case("Recurrent", later(common.Recurrent, 1, [4], [2]), randn(3, 5, 4))
    yield case("Noisy", later(discrete.NoisyLinear, 4, 2), seen)


def pfrl():
    from pfrl import policies, q_functions

    def gaussian():
        head = policies.GaussianHeadWithStateIndependentCovariance(2, "diagonal")
        return nn.Sequential(nn.Linear(4, 2), head)

    yield case("Gaussian", gaussian, randn(3, 4))
    build = later(
        q_functions.DistributionalFCStateQFunctionWithDiscreteAction, 4, 2, 5, -1, 1, 16, 1
    )
    yield case("Distributional", build, randn(3, 4))
    yield case("Dueling", later(q_functions.DuelingDQN, 3), images(84, 4))


def deepctr_torch():
    from deepctr_torch import inputs, models

    columns = [inputs.SparseFeat(name, 5) for name in "abc"]
    for name in ("DeepFM", "xDeepFM", "DCN", "AutoInt", "FiBiNET", "NFM"):
        yield case(name, later(getattr(models, name), columns, columns), randint(5, (4, 3)).float())


def pytorch_widedeep():
    from pytorch_widedeep import models

    table = {"column_idx": {"a": 0, "b": 1, "c": 2}, "continuous_cols": ["c"]}
    table |= {"cat_embed_input": [("a", 4), ("b", 4)]}
    rows = torch.cat([randint(1, 4, (4, 2)).float(), rand(4, 1)], 1)
    for name in ("SAINT", "FTTransformer", "TabPerceiver", "TabFastFormer"):
        yield case(name, later(getattr(models, name), **table), rows)
    yield case("AttentiveRNN", later(models.AttentiveRNN, 50, embed_dim=8), tokens())


def torchxrayvision():
    from torchxrayvision import autoencoders, models

    yield case("DenseNet", later(models.DenseNet, block_config=(2, 2)), images(224, 1))
    yield case("AutoEncoder", autoencoders.ResNetAE, images(224, 1))


def audio_diffusion_pytorch():
    from audio_diffusion_pytorch import DiffusionModel, UNetV0

    sizes = {"in_channels": 1, "channels": [8, 16], "factors": [1, 2], "items": [1, 1]}
    yield case("Diffusion", later(DiffusionModel, net_t=UNetV0, **sizes), randn(3, 1, 64))


def compressai():
    from compressai import models

    yield case("Factorized", later(models.FactorizedPrior, 16, 16), images(64))
    yield case("Hyperprior", later(models.ScaleHyperprior, 16, 16), images(64))
    yield case("Cheng", later(models.Cheng2020Attention, 12), images(64))


def segment_anything():
    from segment_anything import modeling as m

    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "use_rel_pos": True, "window_size": 2}
    yield case("Encoder", later(m.ImageEncoderViT, 64, **sizes), images(64))
    prompts = later(m.PromptEncoder, 16, (4, 4), (64, 64), 16)
    yield case("Prompts", prompts, (rand(3, 2, 2), torch.ones(3, 2)), None, None)


def pretrainedmodels():
    import pretrainedmodels as p

    yield case("xception", later(p.xception, pretrained=None), images(71))
    yield case("nasnet", later(p.nasnetamobile, pretrained=None), images(224))


def reformer_pytorch():
    from reformer_pytorch import ReformerLM

    sizes = {"heads": 2, "bucket_size": 4, "causal": True}
    yield case("LM", later(ReformerLM, 50, 16, 2, 16, **sizes), tokens(16))


def st_moe_pytorch():
    from st_moe_pytorch import MoE, SparseMoEBlock

    yield case("Block", lambda: SparseMoEBlock(MoE(16, 4), add_ff_before=True), randn(3, 8, 16))


def slot_attention():
    from slot_attention import SlotAttention

    yield case("Slots", later(SlotAttention, 4, 16), randn(3, 8, 16))


def graph_transformer_pytorch():
    from graph_transformer_pytorch import GraphTransformer

    mask = torch.arange(6) < torch.tensor([[6], [5], [4]])
    build = later(GraphTransformer, 16, 2, with_feedforwards=True, gated_residual=True)
    yield case("Graph", build, randn(3, 6, 16), randn(3, 6, 6, 16), mask=mask)


def blitz():
    from blitz import modules

    yield case("Linear", later(modules.BayesianLinear, 4, 2), randn(3, 4))
    yield case("LSTM", later(modules.BayesianLSTM, 4, 8), randn(3, 5, 4))


def pytorch_metric_learning():
    from pytorch_metric_learning import losses

    labels = torch.tensor([0, 1, 2, 0, 1, 2])
    for name in ("ArcFaceLoss", "ProxyAnchorLoss", "SoftTripleLoss"):
        yield case(name, later(getattr(losses, name), 3, 8), randn(6, 8), labels)


def torchcrf():
    from torchcrf import CRF

    mask = torch.arange(6) < torch.tensor([[6], [5], [4]])
    yield case("CRF", later(CRF, 4, batch_first=True), randn(3, 6, 4), randint(4, (3, 6)), mask)


LIBRARIES = (
    *(speechbrain, encodec, demucs, openunmix, neuralforecast, braindecode, tianshou, pfrl),
    *(deepctr_torch, pytorch_widedeep, torchxrayvision, compressai),
    *(audio_diffusion_pytorch, segment_anything, pretrainedmodels, reformer_pytorch, blitz),
    *(st_moe_pytorch, slot_attention, graph_transformer_pytorch, torchcrf),
    pytorch_metric_learning,
)
