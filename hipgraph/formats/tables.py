"""hipDNN's tables, with their fields in slot order. The binary format, JSON and schemas/ all follow from these."""

from dataclasses import replace

from hipgraph import ops
from hipgraph.formats import limits
from hipgraph.formats.schema import (
    BOOL,
    BYTES,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    STRING,
    UBYTE,
    UINT,
    Enum,
    Field,
    Number,
    Rule,
    Struct,
    Table,
    Type,
    Union,
    Vector,
)
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType

REQUIRED, DEFAULTED, OMITTED = Rule


def enum_of(choice: type[Choice], unset: str) -> Enum:
    """`choice`, with the name of value 0 in front. It is lower case in JSON."""
    members = [choice(value).name for value in range(1, len(choice) + 1)]
    names = (unset, *(f"{name}_OP" if name in ("MIN", "MAX") else name for name in members))
    return Enum(choice.__name__, names, tuple(name.lower() for name in names))


def _upper_case(enum: Enum) -> Enum:
    return replace(enum, spellings=enum.names)


def _listed(name: str, *names: str) -> Enum:
    return Enum(name, names, tuple(name.lower() for name in names))


DATA_TYPE = enum_of(DataType, "UNSET")
POINTWISE_MODE = enum_of(ops.PointwiseMode, "UNSET")
CONV_MODE = _upper_case(enum_of(ops.ConvMode, "UNSET"))
PHASE_BY_NAME = _upper_case(enum_of(ops.NormFwdPhase, "NOT_SET"))
PHASE_BY_NUMBER = replace(PHASE_BY_NAME, spellings=(0, 1, 2))
REDUCTION_MODE = replace(enum_of(ops.ReductionMode, "NOT_SET"), spellings=("not_set", *map(str, ops.ReductionMode)))
RESAMPLE_MODE = enum_of(ops.ResampleMode, "NOT_SET")
PADDING_MODE = enum_of(ops.PaddingMode, "PADDING_NOT_SET")
DIAGONAL_ALIGNMENT = _upper_case(_listed("DiagonalAlignment", "TOP_LEFT", "BOTTOM_RIGHT"))
ATTENTION_IMPLEMENTATION = _upper_case(_listed("AttentionImplementation", "AUTO", "COMPOSITE", "UNIFIED"))
MOE_MODE = _listed("MoeGroupedMatmulMode", "NONE", "GATHER", "SCATTER")

PER_AXIS = Vector(LONG, limits.RANK)
UIDS = Vector(LONG)


def fields(names: str, type: Type, section: str | None = None, unset: Rule = DEFAULTED) -> list[Field]:
    """Fields of one type. A name that ends in "?" is optional, and JSON treats it by the rule `unset`."""
    return [
        Field(name.rstrip("?"), type, unset if name.endswith("?") else REQUIRED, name.endswith("?"), section=section)
        for name in names.split()
    ]


def _uids(ports: str, section: str | None = None, unset: Rule = DEFAULTED) -> list[Field]:
    return [replace(field, name=f"{field.name}_tensor_uid") for field in fields(ports, LONG, section, unset)]


def _inputs(ports: str, unset: Rule = DEFAULTED) -> list[Field]:
    return _uids(ports, "inputs", unset)


def _outputs(ports: str, unset: Rule = DEFAULTED) -> list[Field]:
    return _uids(ports, "outputs", unset)


def _attention_settings(section: str) -> list[Field]:
    return [
        *fields("alibi_mask padding_mask causal_mask causal_mask_bottom_right", BOOL, section),
        *fields("dropout_probability? attn_scale_value?", FLOAT, section),
        *fields("left_bound? right_bound?", LONG, section),
    ]


_PEER_STATS = Field("peer_stats_tensor_uid", UIDS, section="inputs")
_CONVOLUTION = (
    *fields("pre_padding post_padding stride dilation", PER_AXIS, "parameters"),
    Field("conv_mode", CONV_MODE, section="parameters"),
)
WINDOW = fields("pre_padding post_padding stride window", PER_AXIS)
POOLING = (*WINDOW, Field("resample_mode", RESAMPLE_MODE), Field("padding_mode", PADDING_MODE))
GENERATE_INDEX = Field("generate_index", BOOL, OMITTED, optional=True)

CUSTOM_OP = Table(
    "CustomOpAttributes",
    Field("custom_op_id", STRING),
    *fields("input_tensor_uids output_tensor_uids", UIDS),
    Field("data", BYTES),
)

NODE_TABLES = (
    Table("BatchnormInferenceAttributes", *_inputs("x mean inv_variance scale bias"), *_outputs("y")),
    Table(
        "PointwiseAttributes",
        Field("operation", POINTWISE_MODE, section="inputs"),
        *fields("relu_lower_clip? relu_upper_clip? relu_lower_clip_slope?", FLOAT, "inputs"),
        *_inputs("axis? in_0 in_1? in_2?"),
        *_outputs("out_0"),
        *fields("swish_beta? elu_alpha? softplus_beta?", FLOAT, "inputs"),
    ),
    Table(
        "BatchnormBackwardAttributes",
        *_inputs("dy x mean? inv_variance? scale"),
        _PEER_STATS,
        *_outputs("dx dscale dbias"),
    ),
    Table(
        "BatchnormAttributes",
        *_inputs("x scale bias epsilon"),
        _PEER_STATS,
        *_inputs("prev_running_mean? prev_running_variance? momentum?"),
        *_outputs("y mean? inv_variance? next_running_mean? next_running_variance?"),
    ),
    Table("ConvolutionFwdAttributes", *_inputs("x w"), *_outputs("y"), *_CONVOLUTION),
    Table("ConvolutionBwdAttributes", *_inputs("dy w"), *_outputs("dx"), *_CONVOLUTION),
    Table("ConvolutionWrwAttributes", *_inputs("x dy"), *_outputs("dw"), *_CONVOLUTION),
    Table(
        "BatchnormInferenceAttributesVarianceExt",
        *_inputs("x mean variance scale bias"),
        *_outputs("y"),
        *_inputs("epsilon"),
    ),
    Table("MatmulAttributes", *_inputs("a b"), *_outputs("c")),
    Table(
        "RMSNormAttributes",
        *_inputs("x scale epsilon"),
        *_outputs("y"),
        *_inputs("bias?", OMITTED),
        *_outputs("inv_rms?", OMITTED),
        Field("forward_phase", PHASE_BY_NAME, OMITTED),
    ),
    Table(
        "LayernormAttributes",
        *_inputs("x scale bias epsilon"),
        *_outputs("y"),
        Field("normalized_dim_count", LONG),
        *_outputs("mean? inv_variance?"),
        Field("forward_phase", PHASE_BY_NUMBER, DEFAULTED),
    ),
    Table(
        "SdpaAttributes",
        *_inputs("q k v"),
        *_outputs("o"),
        *_inputs("attn_mask? scale? seq_len_q? seq_len_kv? seed? offset? dropout_mask? dropout_scale?"),
        *_inputs("page_table_k? page_table_v? block_mask? sink_token?"),
        *_inputs("descale_q? descale_k? descale_v? descale_s? scale_s? scale_o?"),
        *_outputs("stats? max? sum_exp? rng_dump? amax_s? amax_o?"),
        *fields("generate_stats?", BOOL, "attributes"),
        *_attention_settings("attributes"),
        *fields("max_seq_len_kv?", INT, "attributes"),
        Field("diagonal_alignment", DIAGONAL_ALIGNMENT, section="attributes"),
        Field("mma_core_mode", DATA_TYPE, section="attributes"),
        Field("implementation", ATTENTION_IMPLEMENTATION, section="attributes"),
    ),
    Table(
        "BlockScaleDequantizeAttributes",
        *_inputs("x scale"),
        *_outputs("y"),
        Field("block_size", Vector(INT, limits.RANK), DEFAULTED),
        Field("is_negative_scale", BOOL, DEFAULTED),
    ),
    Table(
        "BlockScaleQuantizeAttributes",
        *_inputs("x"),
        *_outputs("y scale"),
        Field("block_size", INT, OMITTED),
        Field("axis", LONG, OMITTED, optional=True),
        Field("transpose", BOOL, DEFAULTED),
    ),
    Table(
        "SdpaBackwardAttributes",
        *_inputs("q k v o do stats"),
        *_outputs("dq dk dv"),
        *_inputs("scale? attn_mask? seq_len_q? seq_len_kv? seed? offset?"),
        *_inputs("dropout_mask? dropout_scale? dropout_scale_inv?"),
        *_outputs("dbias?"),
        *_attention_settings("parameters"),
        Field("diagonal_alignment", DIAGONAL_ALIGNMENT, section="parameters"),
    ),
    CUSTOM_OP,
    Table("RMSNormBackwardAttributes", *_inputs("dy x scale inv_rms"), *_outputs("dx dscale dbias?", OMITTED)),
    Table(
        "ReductionAttributes",
        Field("mode", REDUCTION_MODE),
        *_uids("in out"),
        Field("is_deterministic", BOOL, DEFAULTED),
    ),
    Table("ResampleFwdAttributes", *_uids("x y index?", unset=OMITTED), *POOLING, GENERATE_INDEX),
    Table(
        "LayernormBackwardAttributes",
        *_inputs("dy x scale mean? inv_variance? epsilon?"),
        *_outputs("dx dscale dbias"),
        Field("normalized_dim_count", LONG),
    ),
    Table("ResampleBwdAttributes", *_uids("dy dx index?", unset=OMITTED), *POOLING),
    Table(
        "MoeGroupedMatmulAttributes",
        *_inputs("token weight first_token_offset token_index? token_ks?", OMITTED),
        *_outputs("output"),
        Field("mode", MOE_MODE),
        Field("top_k", INT),
    ),
    Table("MoeGroupedMatmulBwdAttributes", *_inputs("doutput token first_token_offset"), *_outputs("dweight")),
)

TENSOR_VALUE = Union(
    "TensorValue",
    (
        Struct("Float32Value", FLOAT),
        Struct("Float16Value", FLOAT),
        Struct("BFloat16Value", FLOAT),
        Struct("Float8Value", UBYTE),
        Struct("Int32Value", INT),
        Struct("Float64Value", DOUBLE),
        Struct("Int64Value", LONG),
        Struct("BoolValue", BOOL),
    ),
    "value_type",
)
VERSION = Struct("EngineApiVersion", UINT, ("major", "minor", "patch"))
UUID = Struct("Uuid", Number("[ubyte:16]", "16s"), ("bytes",))

TENSOR = Table(
    "TensorAttributes",
    Field("uid", LONG),
    Field("name", STRING),
    Field("data_type", DATA_TYPE),
    Field("strides", PER_AXIS, DEFAULTED),
    Field("dims", PER_AXIS),
    Field("virtual", BOOL),
    Field("value", TENSOR_VALUE, OMITTED),
    Field("is_runtime_pass_by_value", BOOL, DEFAULTED),
    Field("ragged_offset_tensor_uid", LONG, OMITTED, optional=True),
    Field("alignment", LONG, DEFAULTED, default=16),
    Field("ragged_offset_multiplier", LONG, DEFAULTED, default=1),
)
NODE = Table(
    "Node",
    Field("name", STRING),
    Field("compute_data_type", DATA_TYPE, DEFAULTED),
    Field("attributes", Union("NodeAttributes", NODE_TABLES, "type")),
)
GRAPH = Table(
    "Graph",
    Field("name", STRING),
    *fields("compute_data_type intermediate_data_type io_data_type", DATA_TYPE),
    Field("tensors", Vector(TENSOR, limits.TENSORS)),
    Field("nodes", Vector(NODE, limits.NODES)),
    Field("preferred_engine_id", LONG, OMITTED, optional=True),
    Field("is_override_shape_enabled", BOOL, DEFAULTED),
    Field("min_required_engine_api_version", VERSION, OMITTED),
    Field("id", UUID, OMITTED),
)

CONTAINER = Table("SerializedGraphAndPlan", *fields("graph_blob plan_blob", BYTES))
CONTAINER_IDENTIFIER = b"HDGP"
