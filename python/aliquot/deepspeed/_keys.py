"""Every key of a DeepSpeed config, and what becomes of it. docs/migrating.md says the same."""

from dataclasses import dataclass

from . import _values


@dataclass(frozen=True)
class Key:
    """Honoured, unless it has one of the two reasons."""

    read: _values.Reader
    needless: str = ""
    refused: str = ""
    harmless: object = None
    """A value that is not refused. Nor is one that turns the feature off."""


ZERO = "zero_optimization."
BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
KEYS: dict[str, Key] = {}


def _add(prefix: str = "", *, needless: str = "", refused: str = "", **names: str) -> None:
    """Each other keyword is a reader of `_values`, and lists the keys that it reads."""
    for reader, listed in names.items():
        key = Key(getattr(_values, reader), needless, refused)
        KEYS.update({prefix + name: key for name in listed.split()})


_add(
    count=" ".join(BATCH),
    number="gradient_clipping",
    flag="managed_gradient_accumulation dataloader_drop_last fp16.enabled bf16.enabled "
    "torch_autocast.enabled",
    precision="torch_autocast.dtype",
    patterns="data_types.keep_in_fp32_modules",
    text="optimizer.type scheduler.type",
    anything="optimizer.params scheduler.params",
    size="tensor_parallel.autotp_size pipeline.activation_checkpoint_interval",
)
_add(
    ZERO,
    stage="stage",
    tier="offload_param.device offload_optimizer.device",
    text="offload_param.nvme_path offload_optimizer.nvme_path",
    flag="cpu_offload cpu_offload_param zero_quantized_weights zero_quantized_gradients",
    size="zero_hpz_partition_size",
)
KEYS[ZERO + "mics_shard_size"] = Key(_values.whole(-1))

_TRANSFERS = "Aliquot sizes, orders and overlaps its own transfers"
_add(
    ZERO,
    needless=_TRANSFERS,
    size="reduce_bucket_size allgather_bucket_size sub_group_size prefetch_bucket_size "
    "param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance module_granularity_threshold",
    flag="contiguous_gradients reduce_scatter allgather_partitions overlap_comm "
    "use_multi_rank_bucket_allreduce use_all_reduce_for_fetch_params allgather_sequential "
    "round_robin_gradients parameter_alignment mics_hierarchical_params_gather",
    anything="leaf_module zeropp_loco_param",
)
_add(
    needless=_TRANSFERS,
    flag="prescale_gradients disable_allgather sparse_gradients",
    number="gradient_predivide_factor",
    precision="communication_data_type seq_parallel_communication_data_type "
    "data_types.grad_accum_dtype",
)
_OFFLOADING = "Aliquot sizes, pins and overlaps its own offloading"
for _section in ("offload_param.", "offload_optimizer."):
    _add(ZERO + _section, needless=_OFFLOADING, flag="pin_memory", size="buffer_count")
_add(ZERO + "offload_param.", needless=_OFFLOADING, size="buffer_size max_in_cpu")
_add(
    ZERO + "offload_optimizer.",
    needless=_OFFLOADING,
    flag="pipeline_read pipeline_write fast_init super_offload",
    number="ratio cpuadam_cores_perc",
)
_add(
    ZERO,
    needless=_OFFLOADING,
    flag="cpu_offload_use_pin_memory retain_gpu_grad_partition_until_step",
    anything="reflow",
)
_add(needless=_OFFLOADING, anything="aio")
_add(
    needless="Aliquot keeps its own loss scale, and skips a step whose gradient is not finite",
    number="fp16.loss_scale fp16.min_loss_scale",
    size="fp16.initial_scale_power fp16.loss_scale_window fp16.hysteresis",
    flag="fp16.consecutive_hysteresis bf16.check_grad_overflow bf16.immediate_grad_update",
)
_add(
    needless="inputs and buffers keep their dtypes, and are cast where an operator needs it",
    flag="fp16.auto_cast",
    precision="data_types.buffer_dtype",
    anything="torch_autocast.lower_precision_safe_modules",
)
_CHECKPOINTS = "checkpoints resume on any layout, and whole weights can always be saved"
_add(
    ZERO,
    needless=_CHECKPOINTS,
    flag="gather_16bit_weights_on_model_save load_from_fp32_weights elastic_checkpoint "
    "pipeline_loading_checkpoint",
)
_add(needless=_CHECKPOINTS, anything="checkpoint datastates nebula")
_add(
    needless="Aliquot writes no logs; see aliquot.stats and aliquot.record",
    flag="wall_clock_breakdown memory_breakdown dump_state",
    anything="steps_per_print log_level timers flops_profiler comms_logger tensorboard wandb "
    "csv_monitor comet",
)
_INTERNAL = "they concern DeepSpeed's own code"
_add(
    needless=_INTERNAL,
    flag="zero_allow_untested_optimizer zero_force_ds_cpu_optimizer optimizer.legacy_fusion "
    "disable_python_gc graph_harvesting use_data_before_expert_parallelism",
    anything="compile autotuning hybrid_engine vocabulary_size activation_checkpointing",
)
_add(
    ZERO,
    needless=_INTERNAL,
    flag="compute_grad_norm ignore_unused_parameters legacy_stage1 memory_efficient_linear "
    "override_module_apply log_trace_cache_warnings enable_sanity_checks "
    "save_muon_momentum_buffer_in_memory",
)
_add(
    "pipeline.",
    needless=_INTERNAL,
    anything="stages partition seed_layers pipe_partitioned grad_partitioned use_reentrant "
    "schedule",
)
_add(
    "tensor_parallel.",
    needless="Aliquot splits layers by its own plans",
    anything="dtype tp tensor_parallel tp_overlap_comm partition_config preset_model "
    "keep_module_on_host injection_policy_tuple vocab_parallel_lm_head "
    "vocab_parallel_ce_backend vocab_parallel_embedding replace_with_kernel_inject "
    "kernel_inject",
)
_add(needless="DeepSpeed does not read them either", anything="gradient_checkpointing")

_add(
    refused="Aliquot keeps neither master weights nor optimizer state in half precision",
    flag="fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads "
    "bf16.bf16_optimizer_states",
)
_add(refused="use the fp16 or bf16 section", anything="amp data_types.param_dtype")
_add(ZERO, refused="Aliquot updates every weight at every step", anything="zenflow")
_add(ZERO, refused="Aliquot stores no weight quantized", flag="zero_quantized_nontrainable_weights")
_add(
    refused="Aliquot does not change the model",
    anything="sparse_attention compression_training quantize_training weight_quantization "
    "eigenvalue progressive_layer_drop expert_parallel",
)
_add(
    refused="Aliquot does not change the data or the batch size",
    anything="data_efficiency curriculum_learning elasticity",
)
KEYS["sequence_parallel_size"] = Key(
    _values.count,
    refused="give all ranks of a group whole sequences, and use --context",
    harmless=1,
)
KEYS["data_parallel_size"] = Key(_values.count, needless="it follows from the number of ranks")
KEYS["gradient_allreduce_op"] = Key(
    _values.one_of("mean", "sum"), refused="gradients are averaged over the ranks", harmless="mean"
)

SECTIONS = {path.rpartition(".")[0] for path in KEYS} - {""}

_OF_STAGE_3 = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save "
    "module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"
)
OLD_NAMES = {
    "bfloat16": "bf16",
    "bf16.check_overflow": "bf16.check_grad_overflow",
    ZERO + "cpu_offload_params": ZERO + "cpu_offload_param",
    ZERO + "stage3_gather_fp16_weights_on_model_save": ZERO + "gather_16bit_weights_on_model_save",
} | {f"{ZERO}stage3_{name}": ZERO + name for name in _OF_STAGE_3.split()}
