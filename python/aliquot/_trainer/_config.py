"""Joins a Trainer's arguments and its DeepSpeed config, as Transformers does for DeepSpeed."""

from typing import Any

from .._engine import OptionError
from .._training._adapting import read_own_options, refuse_split_models, with_fp32_layers
from ..deepspeed._config import AUTO, Config

# The options that say where weights lie and how they compute.
_OF_WEIGHTS = (
    *("stage", "precision", "device", "offload", "offload_dir", "shard_within", "host_copy"),
    *("compress", "transport", "unit_bytes", "timeout"),
)


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class TrainerConfig:
    def __init__(self, args: Any) -> None:
        self._args = args
        self._own = read_own_options(getattr(args, "aliquot", None))
        self._config = Config(args.deepspeed) if args.deepspeed else None
        if args.save_on_each_node:
            raise OptionError("save_on_each_node: checkpoints need a folder that all ranks share")
        if self._config is None:
            return
        rows, passes = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if not args.auto_find_batch_size:
            self._match("train_micro_batch_size_per_gpu", rows, "per_device_train_batch_size")
            self._match("train_batch_size", rows * passes * args.world_size, "the whole batch")
        self._match("gradient_accumulation_steps", passes, "gradient_accumulation_steps")
        self._match("gradient_clipping", args.max_grad_norm, "max_grad_norm")
        self._config.fill("gradient_clipping", args.max_grad_norm, if_unset=True)
        self._match("optimizer.params.lr", args.learning_rate, "learning_rate")
        self._match("optimizer.params.betas", (args.adam_beta1, args.adam_beta2), "adam_beta1, 2")
        self._match("optimizer.params.eps", args.adam_epsilon, "adam_epsilon")
        self._match("optimizer.params.weight_decay", args.weight_decay, "weight_decay")
        self._match("scheduler.params.warmup_max_lr", args.learning_rate, "learning_rate")
        self._config.fill("scheduler.params.warmup_min_lr", 0.0)
        for name in ("bf16", "fp16"):
            self._match(f"{name}.enabled", self._precision() == name, name)
        if self._config.autocast:
            raise OptionError(f"{self._config.name}: with a Trainer, use bf16 for torch_autocast")

    def _match(self, path: str, value: Any, argument: str) -> None:
        assert self._config is not None
        if (written := self._config.get(path)) not in (None, AUTO, value):
            raise OptionError(
                f"{self._config.name}: {path} is {written}, but the Trainer has {value} for "
                f'{argument}; make them equal, or write "auto"'
            )
        self._config.fill(path, value)

    def _precision(self) -> str | None:
        for name in ("bf16", "fp16"):
            for_evaluation = self._config is not None and getattr(self._args, f"{name}_full_eval")
            if getattr(self._args, name) or for_evaluation:
                return name
        return None

    def start(self, speak: bool, optimizer: Any, scheduler: Any) -> None:
        """Takes the optimizer and scheduler that the Trainer was given, or None."""
        if self._config is not None:
            self._config.start(speak and self._args.process_index == 0, optimizer, scheduler)

    def options(self, model: Any) -> dict[str, Any]:
        """The options of `prepare` for the trained model."""
        options = {} if self._config is None else self._config.options()
        limit = self._args.max_grad_norm
        options |= {"precision": self._precision(), "timeout": self._args.ddp_timeout}
        options |= {"max_grad_norm": limit if limit and limit > 0 else None}
        options |= {"device": self._args.device} | self._own
        refuse_split_models(options, "a Trainer")
        for name in ("bf16", "fp16"):
            if getattr(self._args, f"{name}_full_eval") and options["precision"] != name:
                raise OptionError(
                    f"{name}_full_eval needs {name}, as a prepared model has one dtype"
                )
        add = with_fp32_layers if self._config is None else self._config.with_fp32_layers
        return self._with_fp32_head(add(options, model), model)

    def _with_fp32_head(self, options: dict[str, Any], model: Any) -> dict[str, Any]:
        """TRL's cast of the head leaves no trace on a model that is all fp32."""
        wanted = getattr(self._args, "cast_lm_head_to_fp32", False) and "keep_fp32" in options
        head = getattr(model, "lm_head", None) if wanted else None
        if head is None:
            return options
        own = set(map(id, head.parameters()))
        names = [name for name, each in model.named_parameters() if id(each) in own]
        return options | {"keep_fp32": [*_listed(options["keep_fp32"]), *names]}

    def options_for_frozen(self, model: Any) -> dict[str, Any]:
        """The options for another model, such as a reference, which is not trained."""
        options = self.options(model)
        # The user's names are those of the trained model, which this one need not have.
        known = {name for name, _ in (*model.named_modules(), *model.named_parameters())}
        kept = [name for name in _listed(options.get("keep_fp32")) if name in known]
        frozen = {name: options[name] for name in _OF_WEIGHTS if name in options}
        if frozen.get("offload") != "disk":
            frozen.pop("offload_dir", None)
        return frozen | {"keep_fp32": kept}

    @property
    def updates_in_backward(self) -> bool:
        return self._own.get("update_in_backward") is True

    def make_optimizer(self, parameters: Any) -> Any:
        """None unless a config names one."""
        return None if self._config is None else self._config.make_optimizer(parameters)

    def make_scheduler(self, optimizer: Any, steps: int) -> Any:
        if self._config is None:
            return None
        self._match("scheduler.params.total_num_steps", steps, "the number of steps")
        warmup = max(1, self._args.get_warmup_steps(steps))
        self._match("scheduler.params.warmup_num_steps", warmup, "warmup_steps")
        return self._config.make_scheduler(optimizer)
