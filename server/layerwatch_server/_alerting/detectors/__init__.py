"""The built-in detectors, one a file."""

from typing import Any

from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.detectors.activation_growth import ActivationGrowth
from layerwatch_server._alerting.detectors.activation_jump import ActivationJump
from layerwatch_server._alerting.detectors.attention_collapse import AttentionCollapse
from layerwatch_server._alerting.detectors.check_failed import CheckFailed
from layerwatch_server._alerting.detectors.dead_units import DeadUnits
from layerwatch_server._alerting.detectors.duplicate_batches import DuplicateBatches
from layerwatch_server._alerting.detectors.eval_mode import EvalMode
from layerwatch_server._alerting.detectors.exploding_gradients import ExplodingGradients
from layerwatch_server._alerting.detectors.explosion import Explosion
from layerwatch_server._alerting.detectors.gradient_spike import GradientSpike
from layerwatch_server._alerting.detectors.hasty_schedule import HastySchedule
from layerwatch_server._alerting.detectors.input_drift import InputDrift
from layerwatch_server._alerting.detectors.input_form import InputForm
from layerwatch_server._alerting.detectors.input_shift import InputShift
from layerwatch_server._alerting.detectors.label_offset import LabelOffset
from layerwatch_server._alerting.detectors.loss_divergence import LossDivergence
from layerwatch_server._alerting.detectors.loss_scale_collapse import LossScaleCollapse
from layerwatch_server._alerting.detectors.loss_spike import LossSpike
from layerwatch_server._alerting.detectors.memory_creep import MemoryCreep
from layerwatch_server._alerting.detectors.missing_gradients import MissingGradients
from layerwatch_server._alerting.detectors.mostly_frozen import MostlyFrozen
from layerwatch_server._alerting.detectors.no_causal_mask import NoCausalMask
from layerwatch_server._alerting.detectors.no_end_token import NoEndToken
from layerwatch_server._alerting.detectors.no_labels import NoLabels
from layerwatch_server._alerting.detectors.non_finite import NonFinite
from layerwatch_server._alerting.detectors.odd_input import OddInput
from layerwatch_server._alerting.detectors.output_shift import OutputShift
from layerwatch_server._alerting.detectors.overfitting import Overfitting
from layerwatch_server._alerting.detectors.padding_in_loss import PaddingInLoss
from layerwatch_server._alerting.detectors.piling_gradients import PilingGradients
from layerwatch_server._alerting.detectors.poor_initialization import PoorInitialization
from layerwatch_server._alerting.detectors.random_validation import RandomValidation
from layerwatch_server._alerting.detectors.rank_difference import RankDifference
from layerwatch_server._alerting.detectors.repeated_input import RepeatedInput
from layerwatch_server._alerting.detectors.rounded_updates import RoundedUpdates
from layerwatch_server._alerting.detectors.router_collapse import RouterCollapse
from layerwatch_server._alerting.detectors.run_failed import RunFailed
from layerwatch_server._alerting.detectors.run_lost import RunLost
from layerwatch_server._alerting.detectors.run_stalled import RunStalled
from layerwatch_server._alerting.detectors.saturated_units import SaturatedUnits
from layerwatch_server._alerting.detectors.skipped_step import SkippedStep
from layerwatch_server._alerting.detectors.slow_steps import SlowSteps
from layerwatch_server._alerting.detectors.stalled_loss import StalledLoss
from layerwatch_server._alerting.detectors.starved_model import StarvedModel
from layerwatch_server._alerting.detectors.straggler import Straggler
from layerwatch_server._alerting.detectors.stuck_parameters import StuckParameters
from layerwatch_server._alerting.detectors.unfamiliar_inputs import UnfamiliarInputs
from layerwatch_server._alerting.detectors.unoptimized_parameters import UnoptimizedParameters
from layerwatch_server._alerting.detectors.update_ratio import UpdateRatio
from layerwatch_server._alerting.detectors.validation_skew import ValidationSkew
from layerwatch_server._alerting.detectors.vanishing_gradients import VanishingGradients
from layerwatch_server._alerting.detectors.weight_growth import WeightGrowth
from layerwatch_server._alerting.detectors.weight_jump import WeightJump
from layerwatch_server._alerting.detectors.wrong_loss import WrongLoss

# Causes come before their effects: of findings that begin together, the first here leads.
DETECTORS: dict[str, type[Detector[Any]]] = {
    detector.name: detector
    for detector in (
        CheckFailed,
        NoLabels,
        NonFinite,
        InputForm,
        RepeatedInput,
        InputShift,
        OddInput,
        InputDrift,
        ValidationSkew,
        UnfamiliarInputs,
        OutputShift,
        WrongLoss,
        LabelOffset,
        NoCausalMask,
        PaddingInLoss,
        NoEndToken,
        DuplicateBatches,
        HastySchedule,
        RoundedUpdates,
        MostlyFrozen,
        EvalMode,
        RandomValidation,
        PilingGradients,
        UnoptimizedParameters,
        RankDifference,
        PoorInitialization,
        UpdateRatio,
        WeightJump,
        WeightGrowth,
        AttentionCollapse,
        RouterCollapse,
        ActivationJump,
        SaturatedUnits,
        DeadUnits,
        MissingGradients,
        VanishingGradients,
        ExplodingGradients,
        Explosion,
        ActivationGrowth,
        LossScaleCollapse,
        StuckParameters,
        GradientSpike,
        LossDivergence,
        LossSpike,
        SkippedStep,
        StalledLoss,
        Overfitting,
        MemoryCreep,
        StarvedModel,
        Straggler,
        SlowSteps,
        RunFailed,
        RunLost,
        RunStalled,
    )
}
