"""The errors and warnings that are true. They are model-labelled, from each library's source."""

UNUSED, DETACHED = "unused-parameter", "detached-parameter"
LAYER_DROP = {"sometimes-unused": "Layer drop skips whole layers, which stops DDP."}
GROUP_MATRIX = {"unregistered-tensor": "The group matrix is a plain attribute."}
WRAPPED_TWICE = {"storage-only-tie": "The sampler wraps each Parameter in a second one."}

REAL_FAULTS = {
    "transformers.Wav2Vec2": LAYER_DROP,
    "x_transformers.LayerDrop": LAYER_DROP,
    "monai.SegResNetVAE": {UNUSED: "vae_fc2 is built even when no deviation is estimated."},
    "monai.ViT": {UNUSED: "norm_cross_attn is built even without cross-attention."},
    "segmentation_models_pytorch.PSPNet": {
        UNUSED: "The encoder keeps the stages beyond its depth.",
        DETACHED: "The encoder runs one stage too many, and slices its result away.",
    },
    "segmentation_models_pytorch.FPN": {UNUSED: "The encoder keeps the classifier's conv_head."},
    "torch_geometric.TransformerConv": {UNUSED: "lin_skip is built even without root_weight."},
    "pytorch_tabnet.TabNet": {UNUSED: "The outer initial_bn is never called.", **GROUP_MATRIX},
    "pytorch_tabnet.Pretraining": GROUP_MATRIX,
    "monai.UNetPlusPlus": {DETACHED: "Three heads run even without deep supervision."},
    "torchfm.PNN": {UNUSED: "The linear part is built and never called."},
    "snac.SNAC": {DETACHED: "The codebook is detached, and no loss is computed for it."},
    "torchfm.AFM": {"random-in-eval": "F.dropout is called without training=self.training."},
    "dynamic_network_architectures.Plain": {
        UNUSED: "The heads for deep supervision are always built."
    },
    "diffusers.Tiny": {DETACHED: "Forward casts the latents to bytes, which cuts off the encoder."},
    "encodec.Codec": {DETACHED: "Forward decodes the codes, so the encoder cannot be trained."},
    "pytorch_widedeep.FTTransformer": {UNUSED: "The first block builds a norm that it skips."},
    "pytorch_widedeep.TabPerceiver": {UNUSED: "Self-attention blocks build a norm for keys."},
    "audio_diffusion_pytorch.Diffusion": {"repeated-layer": "The time MLP repeats one Linear."},
    "blitz.Linear": WRAPPED_TWICE,
    "blitz.LSTM": WRAPPED_TWICE,
    "pypots.TimesNet": {UNUSED: "layer_norm is built and never called."},
    "pypots.FreTS": {UNUSED: "The channel learner is built though a setting switches it off."},
}
