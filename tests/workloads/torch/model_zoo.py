"""Typical PyTorch modules and losses, each with a dataset and a reference for its accuracy."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ROW_COUNT = 120
_RNG = np.random.default_rng(0)
FEATURES = _RNG.normal(size=(ROW_COUNT, 6))
IMAGES = _RNG.normal(size=(ROW_COUNT, 2, 6, 6))
SEQUENCES = _RNG.normal(size=(ROW_COUNT, 5, 6))
TOKENS = _RNG.integers(1, 11, (ROW_COUNT, 5))
IS_PADDING = np.arange(5) >= _RNG.integers(2, 6, (ROW_COUNT, 1))
LABELS = FEATURES[:, :3].argmax(1)
MULTI_LABELS = (FEATURES[:, :3] > 0).astype(float)
NEXT_TOKENS = np.where(IS_PADDING, -100, (TOKENS + 1) % 11)


# Modules


def build_mlp(*middle_layers, output_count=3):
    return nn.Sequential(nn.Linear(6, 8), *middle_layers, nn.Tanh(), nn.Linear(8, output_count))


def build_dropout_mlp():
    return build_mlp(nn.Dropout(0.3))


def build_batch_norm_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 3)
    )


def build_untracked_batch_norm_mlp():
    return build_mlp(nn.BatchNorm1d(8, track_running_stats=False))


def build_mlp_with_eval_mode_layers():
    norm = nn.BatchNorm1d(8).requires_grad_(False).eval()
    norm.running_mean.normal_()
    return build_mlp(norm, nn.Dropout(0.5).eval())


def build_random_feature_mlp():
    return nn.Sequential(nn.Linear(6, 6).requires_grad_(False), *build_mlp())


def build_spectral_norm_mlp():
    return build_mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))


def build_hook_spectral_norm_mlp():
    return build_mlp(nn.utils.spectral_norm(nn.Linear(8, 8)))


def build_lazy_mlp():
    return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3))


def build_sparse_embedding_model():
    return nn.Sequential(nn.Embedding(11, 2, sparse=True), nn.Flatten(), nn.Linear(10, 3))


def build_single_output_mlp():
    return build_mlp(output_count=1)


def build_sigmoid_mlp():
    return nn.Sequential(build_single_output_mlp(), nn.Sigmoid())


def build_eight_output_mlp():
    return build_mlp(output_count=8)


def build_segmentation_model():
    return nn.Conv2d(2, 6, 3, padding=1)


class EvalModeInTrain(nn.Sequential):
    """Its `train` keeps the first layer in eval mode."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(6).requires_grad_(False), *build_mlp())
        self[0].running_var.fill_(9)

    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


class FreezingInTrain(EvalModeInTrain):
    """Its `train` also freezes the second layer."""

    def train(self, mode=True):
        self[1].requires_grad_(False)
        return super().train(mode)


class BufferRebinding(nn.Module):
    """Rebinds its buffer and modifies its input. It has an unused layer and a plain tensor."""

    def __init__(self):
        super().__init__()
        self.mlp = build_mlp()
        self.unused = nn.Linear(2, 2)
        self.scale = torch.randn(6).double()
        self.register_buffer("center", torch.zeros(6), persistent=False)

    def forward(self, x):
        if self.training:
            self.center = 0.7 * self.center + 0.3 * x.mean(0)
        return self.mlp(x.sub_(self.center) * self.scale)


class MeanTeacher(nn.Module):
    """Updates frozen parameters as a moving average of the trainable ones."""

    def __init__(self):
        super().__init__()
        self.student = build_mlp()
        self.teacher = build_mlp().requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())

    def forward(self, x):
        if self.training:
            pairs = zip(self.teacher.parameters(), self.student.parameters(), strict=True)
            for average, parameter in pairs:
                average.data = 0.8 * average.data + 0.2 * parameter.data
        return self.student(x), self.teacher(x)


class CheckpointedDropout(nn.Module):
    use_reentrant = False

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.body = build_dropout_mlp()

    def forward(self, x):
        if not self.training:
            return self.body(self.stem(x))
        return checkpoint(self.body, self.stem(x), use_reentrant=self.use_reentrant)


class ReentrantCheckpointedDropout(CheckpointedDropout):
    use_reentrant = True


class PythonRngNoise(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward(x * random.uniform(0.5, 1.5) if self.training else x)


class LstmClassifier(nn.Module):
    """Also returns its state, whose batch axis is the second."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        hidden, state = self.lstm(x)
        return self.head(hidden[:, -1]), state


class TiedEmbeddingTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return {"logits": self.head(self.layer(self.embedding(tokens))) / 4}


class AuxiliaryLossOutput(nn.Module):
    """Returns a term of its loss, as a variational autoencoder does."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.decoder = nn.Linear(4, 3)

    def forward(self, x):
        latent = self.encoder(x)
        noise = torch.randn_like(latent) if self.training else 0
        return self.decoder(latent + noise), latent.mean(0).square().sum()


class ComplexBuffer(nn.Linear):
    """Rotates its input, as a rotary position embedding does."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("rotation", torch.polar(torch.ones(3), torch.arange(3.0)))

    def forward(self, x):
        rotated = torch.view_as_complex(x.view(-1, 3, 2)) * self.rotation
        return super().forward(torch.view_as_real(rotated).flatten(1))


class TimeAxisCentering(nn.Linear):
    """Accepts an extra channel axis, but then centers along the wrong axis."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward((x - x.mean(1, keepdim=True)).flatten(1)[:, :6])


class InternalLoss(nn.Module):
    """Computes its own loss, without the targets."""

    def __init__(self):
        super().__init__()
        self.mlp = build_mlp()

    def forward(self, x):
        logits = self.mlp(x)
        return {"loss": F.cross_entropy(logits, x[:, :3].argmax(1)), "logits": logits}


# Losses


def compute_consistency_loss(outputs, y):
    return F.cross_entropy(outputs[0], y) + F.mse_loss(*outputs)


def compute_first_output_loss(outputs, y):
    return F.cross_entropy(outputs[0], y)


def compute_token_loss(outputs, y):
    return F.cross_entropy(outputs["logits"].transpose(1, 2), y)


def compute_shifted_token_loss(outputs, y):
    logits = outputs["logits"][:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), y[:, 1:].flatten(), ignore_index=0)


def compute_loss_with_auxiliary_term(outputs, y):
    return F.cross_entropy(outputs[0], y) + 0.3 * outputs[1]


def compute_class_weighted_loss(logits, y):
    return F.cross_entropy(logits, y, weight=logits.new_tensor([1, 5, 0.2]))


def compute_probability_loss(probabilities, y):
    return F.binary_cross_entropy(probabilities[:, 0], y)


def compute_squared_error(predictions, y):
    return F.mse_loss(predictions, y)


def get_internal_loss(outputs, y):
    return outputs["loss"]


def compute_one_based_loss(logits, y):
    return F.cross_entropy(logits, y - 1)


def compute_inplace_loss(logits, y):
    logits /= 2
    return F.cross_entropy(logits, y)


def compute_hard_example_loss(logits, y):
    return F.cross_entropy(logits, y, reduction="none").topk(len(y) // 4).values.mean()


def compute_dice_loss(logits, y):
    return 1 - 2 * (logits.sigmoid() * y).sum() / (logits.sigmoid() + y).sum()


# References for accuracy: whether each prediction that counts is correct


def match_argmax(logits, y):
    return logits.argmax(1) == y


def match_first_output(outputs, y):
    return match_argmax(outputs[0], y)


def match_signs(logits, y):
    return (logits > 0) == y


def match_tokens(outputs, y):
    return (outputs["logits"].argmax(2) == y)[y != -100]


def match_shifted_tokens(outputs, y):
    return (outputs["logits"][:, :-1].argmax(2) == y[:, 1:])[y[:, 1:] != 0]


@dataclass
class ModelCase:
    """A workload, with plain PyTorch references for its loss and accuracy."""

    model: Callable
    custom_loss: Callable | None = None
    x: np.ndarray = field(default_factory=lambda: FEATURES)
    y: np.ndarray = field(default_factory=lambda: LABELS)
    match_predictions: Callable | None = match_argmax  # None if there is no accuracy
    expected_task_loss: Callable = F.cross_entropy
    task: str = "classes"

    @property
    def reference_loss(self):
        return self.custom_loss or self.expected_task_loss


MODEL_CASES = {
    "dropout": ModelCase(build_dropout_mlp),
    "batch_norm": ModelCase(build_batch_norm_cnn, x=IMAGES),
    "untracked_batch_norm": ModelCase(build_untracked_batch_norm_mlp),
    "eval_mode_in_init": ModelCase(build_mlp_with_eval_mode_layers),
    "eval_mode_in_train": ModelCase(EvalModeInTrain),
    "random_features": ModelCase(build_random_feature_mlp),
    "spectral_norm": ModelCase(build_spectral_norm_mlp),
    "hook_spectral_norm": ModelCase(build_hook_spectral_norm_mlp),
    "lazy_layers": ModelCase(build_lazy_mlp),
    "rebound_buffer_and_unused_layer": ModelCase(BufferRebinding),
    "mean_teacher": ModelCase(
        MeanTeacher, compute_consistency_loss, match_predictions=match_first_output
    ),
    "checkpoint": ModelCase(CheckpointedDropout),
    "reentrant_checkpoint": ModelCase(ReentrantCheckpointedDropout),
    "python_rng": ModelCase(PythonRngNoise),
    "lstm": ModelCase(
        LstmClassifier, compute_first_output_loss, x=SEQUENCES, match_predictions=match_first_output
    ),
    "tied_embedding_with_padding": ModelCase(
        TiedEmbeddingTransformer,
        x=TOKENS,
        y=NEXT_TOKENS,
        match_predictions=match_tokens,
        expected_task_loss=compute_token_loss,
    ),
    "shifted_targets": ModelCase(
        TiedEmbeddingTransformer,
        compute_shifted_token_loss,
        x=TOKENS,
        y=np.where(IS_PADDING, 0, TOKENS),
        match_predictions=match_shifted_tokens,
    ),
    "sparse_embedding": ModelCase(build_sparse_embedding_model, x=TOKENS),
    "auxiliary_loss": ModelCase(
        AuxiliaryLossOutput, compute_loss_with_auxiliary_term, match_predictions=match_first_output
    ),
    "class_weights": ModelCase(build_dropout_mlp, compute_class_weighted_loss),
    "sigmoid_output": ModelCase(
        build_sigmoid_mlp,
        compute_probability_loss,
        y=LABELS % 2.0,
        match_predictions=lambda probabilities, y: (probabilities[:, 0] > 0.5) == y,
    ),
    "multi_label": ModelCase(
        build_dropout_mlp,
        y=MULTI_LABELS,
        match_predictions=match_signs,
        expected_task_loss=F.binary_cross_entropy_with_logits,
        task="binary",
    ),
    "soft_labels": ModelCase(
        build_dropout_mlp,
        y=np.eye(3)[LABELS] * 0.7 + 0.1,
        match_predictions=lambda logits, y: match_argmax(logits, y.argmax(1)),
    ),
    "target_column": ModelCase(
        build_single_output_mlp,
        compute_squared_error,
        y=FEATURES[:, :1],
        match_predictions=None,
        task="regression",
    ),
    "segmentation": ModelCase(
        build_segmentation_model, x=IMAGES, y=(IMAGES[:, 0] * 2).astype(int) % 6
    ),
    "complex_buffer": ModelCase(ComplexBuffer),
    "freezing_in_train": ModelCase(FreezingInTrain),
    "sequence_inputs": ModelCase(TimeAxisCentering, x=SEQUENCES),
    "internal_loss": ModelCase(
        InternalLoss,
        get_internal_loss,
        match_predictions=lambda outputs, y: match_argmax(outputs["logits"], y),
    ),
    "one_based_labels": ModelCase(
        build_dropout_mlp,
        compute_one_based_loss,
        y=LABELS + 1,
        match_predictions=lambda logits, y: match_argmax(logits, y - 1),
    ),
    "inplace_loss": ModelCase(build_dropout_mlp, compute_inplace_loss),
    "hard_example_mining": ModelCase(build_dropout_mlp, compute_hard_example_loss),
    "dice_loss": ModelCase(
        build_dropout_mlp, compute_dice_loss, y=MULTI_LABELS, match_predictions=match_signs
    ),
    "regression_under_default_task": ModelCase(
        build_single_output_mlp,
        compute_squared_error,
        y=(LABELS[:, None] - 1.0) ** 3 / 2,
        match_predictions=None,
    ),
    "non_contiguous_labels": ModelCase(build_eight_output_mlp, y=LABELS * 3 + 1),
}
