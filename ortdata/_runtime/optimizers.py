"""Chooses which of the runtime's graph optimizers may rewrite a session's graph.

Several give wrong results or errors on valid graphs, so only those in `TRUSTED` run. The runtime
can only be told which to leave out, by name. A release that is newer than the last one surveyed
may have names that are not listed here, so it runs none.
"""

from typing import Any

from ortdata._runtime.flavour import ort

# Each saves time in a common step, and the differential tests exercise it.
TRUSTED = frozenset({"ConstantFolding", "GemmActivationFusion", "NchwcTransformer"})

_NEWEST_SURVEYED = (1, 32)
# What those releases log at severity 0, less the passes that every session needs.
_SURVEYED = frozenset(
    """AttentionFusion Avx2WeightS8ToU8Transformer BiasDropoutFusion BiasGeluFusion
    BiasSkipLayerNormFusion BiasSoftmaxDropoutFusion BiasSoftmaxFusion BitmaskDropoutReplacement
    CommonSubexpressionElimination ConstantFolding ConstantSharing ConvActivationFusion
    ConvAddActivationFusion DoubleQDQPairsRemover DQMatMulNBitsFusion DynamicQuantizeMatMulFusion
    EmbedLayerNormFusion FastGeluFusion FreeDimensionOverrideTransformer
    FuseFp16InitializerToFp32NodeTransformer GatherSliceToSplitFusion GatherToSliceFusion
    GeluFusion GeluFusionL1 GeluFusionL2 GemmActivationFusion GroupQueryAttentionFusion
    GroupQueryAttentionPreNormFusion LayerNormFusion LayerNormFusionL1 LayerNormFusionL2
    Level1_RuleBasedTransformer Level2_RuleBasedTransformer MatMulActivationFusion MatMulAddFusion
    MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulNBitsMlpFusion MatMulNBitsQkvFusion
    MatMulNBitsQLoRAFusion MatMulScaleFusion MatmulTransposeFusion NchwcTransformer
    NhwcTransformer QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer
    QDQSelectorActionTransformer QuickGeluFusion ReshapeFusion RocmBlasAltImpl
    SceLossGradBiasFusion SimplifiedLayerNormFusion SkipLayerNormFusion
    SliceConcatToSpaceToDepthFusion SwiGluFusion TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider WeightBiasQuantization
    WhereDummyDq""".split()  # noqa: SIM905
)


def restrict_optimizers(options: Any) -> list[str]:
    """Set the options' level, and give the names of the optimizers to disable."""
    if tuple(map(int, ort.__version__.split(".")[:2])) > _NEWEST_SURVEYED:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return sorted(_SURVEYED - TRUSTED)
