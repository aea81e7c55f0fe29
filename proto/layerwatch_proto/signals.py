"""What a client derives by itself: the names of `signal` series, and of the facts beside them."""

from typing import NamedTuple

# At the model itself, at every step.
LOSS, LEARNING_RATE = "loss", "lr"
STEP_SECONDS, WAIT_SECONDS = "step_seconds", "wait_seconds"
MEMORY, HOST_MEMORY = "memory_bytes", "host_memory_bytes"
# At the model itself, on sampled steps.
GRADIENT_NORM = "grad_norm"
OUTPUT_ENTROPY, ROW_LOSS = "output_entropy", "row_loss"
COUNTED_SHARE, PADDING_SHARE = "counted_share", "padding_share"
# How often a position's label is the input's token there, the next one, and the one after that.
LABEL_MATCHES = ("label_match_0", "label_match_1", "label_match_2")
# At their layers.
ATTENTION_LOGIT, ATTENTION_ENTROPY = "attention_logit", "attention_entropy"
ATTENTION_AHEAD = "attention_ahead"
EXPERT_LOAD = "expert_load"
ADAM_RATIO = "adam_ratio"

# `state` series. Those that say yes or no are sent only for yes.
# The loss holds a criterion such as cross-entropy, or the model has computed it.
CRITERION = "objective.criterion"
# It is one such criterion of the model's output and nothing else, so it cannot be negative.
ONE_CRITERION = "objective.one_criterion"
# That criterion is `nll_loss`, not negated, of what may be no logarithms.
BARE_LIKELIHOOD = "objective.bare_likelihood"
# The labels are compared with the tokens that a decoder was given, and not with its encoder's.
OF_DECODER = "objective.of_decoder"
# The number of classes that the output's gradient shows, or 0 if it shows none.
CLASSES = "objective.classes"
# Of the `labels` that the model was given: all are ignored; none says where a padded text ends.
NO_LABELS, NO_END = "objective.no_labels", "objective.no_end"
# The model has had more passes with gradients than without, as no agent has.
MOSTLY_TRAINS = "mostly_trains"
# A pass in eval mode drew random numbers; one without gradients followed a step in training mode.
RANDOM_IN_EVAL, VALIDATED_IN_TRAINING_MODE = "random_in_eval", "validated_in_training_mode"
# Every optimizer is torch's own, so none rounds at random or carries its rounding errors on.
PLAIN_OPTIMIZERS = "plain_optimizers"
# From the end of one step to the next one's backward pass, where the ranks meet.
LEAD_SECONDS = "lead_seconds"


class Mistake(NamedTuple):
    """Something wrong with an objective, in the words of both an alert and `check_model`."""

    said: str
    advice: str


NOT_LOGARITHMS = Mistake(
    "`nll_loss` wants log-probabilities, and is given logits or probabilities",
    "Use `cross_entropy` on the logits, or end the model with `log_softmax`.",
)
# Each is a `state` series too, if the loss's graph shows it.
GRAPH_MISTAKES = {
    "objective.squashed_twice": Mistake(
        "The loss wants logits and is given probabilities, so softmax or sigmoid is applied twice",
        "Remove the model's last softmax or sigmoid, or use a loss that takes probabilities.",
    ),
    "objective.not_logarithms": NOT_LOGARITHMS,
    "objective.wrong_dimension": Mistake(
        "The softmax is taken over the batch or the positions, and not over the classes",
        "Pass `dim=1`, where `nll_loss` has the classes.",
    ),
    "objective.one_class": Mistake(
        "Cross-entropy is given a single logit, so the loss is always 0",
        "Give each class a logit, or use `binary_cross_entropy_with_logits`.",
    ),
    "objective.broadcast": Mistake(
        "The loss broadcasts: shapes [N, 1] and [N] compare each prediction with every target",
        "Give both one shape, as with `output.squeeze(-1)`.",
    ),
}
WRONG_SIGN = Mistake(
    "The loss has the wrong sign, so training makes the model worse",
    "Remove the minus: the optimizer minimises what `backward` is called on.",
)
UNSHIFTED = Mistake(
    "The labels equal the inputs: they are not shifted",
    "Compare `logits[:, :-1]` with `ids[:, 1:]`.",
)
SHIFTED_TWICE = Mistake(
    "The labels are shifted twice, so the model learns to skip a token",
    "A Transformers model shifts `labels` by itself: pass them unshifted.",
)
PADDING_COUNTED = Mistake(
    "Padding is counted in the loss",
    "Set the labels of padding to -100, or pass its id as `ignore_index`.",
)
# A match rate above this is the labels' true offset, and padding above that share matters.
MATCHING_SHARE, NOTABLE_PADDING = 0.95, 0.1
