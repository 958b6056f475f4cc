"""Joins a Trainer's arguments and its DeepSpeed config, as Transformers does for DeepSpeed."""

from typing import Any

from .._core import _launch_options
from .._engine import OptionError
from .._training._adapting import read_own_options, refuse_split_models
from .._training._shared_batches import context_in
from ..deepspeed._config import AUTO, Config


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class TrainerConfig(Config):
    """Without `args.deepspeed`, it is a config that leaves everything to the arguments."""

    def __init__(self, args: Any) -> None:
        self._args, self._has_deepspeed = args, bool(args.deepspeed)
        self._own = _launch_options.over(read_own_options(getattr(args, "aliquot", None)))
        self.context = context_in(self._own, args.world_size)
        super().__init__(args.deepspeed or {"gradient_clipping": AUTO})
        if args.save_on_each_node:
            raise OptionError("save_on_each_node: checkpoints need a folder that all ranks share")
        rows, passes = args.per_device_train_batch_size, args.gradient_accumulation_steps
        if not args.auto_find_batch_size:
            self._match("train_micro_batch_size_per_gpu", rows, "per_device_train_batch_size")
            self._match(
                "train_batch_size",
                rows * passes * args.world_size // self.context,
                "the whole batch",
            )
        self._match("gradient_accumulation_steps", passes, "gradient_accumulation_steps")
        self._match("gradient_clipping", args.max_grad_norm, "max_grad_norm")
        self._values.setdefault("gradient_clipping", args.max_grad_norm)
        self._match("optimizer.params.lr", args.learning_rate, "learning_rate")
        self._match("optimizer.params.betas", (args.adam_beta1, args.adam_beta2), "adam_beta1, 2")
        self._match("optimizer.params.eps", args.adam_epsilon, "adam_epsilon")
        self._match("optimizer.params.weight_decay", args.weight_decay, "weight_decay")
        self._match("scheduler.params.warmup_max_lr", args.learning_rate, "learning_rate")
        self._fill("scheduler.params.warmup_min_lr", 0.0)
        for name in ("bf16", "fp16"):
            self._match(f"{name}.enabled", self._precision() == name, name)
        if self.autocast:
            raise OptionError(f"{self.name}: with a Trainer, use bf16 for torch_autocast")

    def _match(self, path: str, value: Any, argument: str) -> None:
        if (written := self.get(path)) not in (None, AUTO, value):
            raise OptionError(
                f"{self.name}: {path} is {written}, but the Trainer has {value} for "
                f'{argument}; make them equal, or write "auto"'
            )
        self._fill(path, value)

    def _fill(self, path: str, value: Any) -> None:
        if self.get(path) == AUTO:
            self._values[path] = value

    def _precision(self) -> str | None:
        for name in ("bf16", "fp16"):
            for_evaluation = self._has_deepspeed and getattr(self._args, f"{name}_full_eval")
            if getattr(self._args, name) or for_evaluation:
                return name
        return None

    def options_for(self, model: Any) -> dict[str, Any]:
        """The options of `prepare` for the trained model."""
        options = self.options() if self._has_deepspeed else {}
        limit = self._args.max_grad_norm
        options |= {"precision": self._precision(), "timeout": self._args.ddp_timeout}
        options |= {"max_grad_norm": limit if limit and limit > 0 else None}
        options |= {"device": self._args.device} | self._own
        refuse_split_models(options, "a Trainer")
        for name in ("bf16", "fp16"):
            if getattr(self._args, f"{name}_full_eval") and options["precision"] != name:
                raise OptionError(f"{name}_full_eval needs {name}: a prepared model has one dtype")
        options = self.with_fp32_layers(options, model)
        # TRL's cast of the head leaves no trace on a model that is all fp32.
        wanted = getattr(self._args, "cast_lm_head_to_fp32", False) and "keep_fp32" in options
        if wanted and (head := getattr(model, "lm_head", None)) is not None:
            own = set(map(id, head.parameters()))
            names = [name for name, each in model.named_parameters() if id(each) in own]
            options["keep_fp32"] = [*_listed(options["keep_fp32"]), *names]
        return options

    def options_for_frozen(self, model: Any) -> dict[str, Any]:
        """The options for another model, such as a reference, which is not trained."""
        options = self.options_for(model)
        # The user's names are those of the trained model, which this one need not have.
        known = {name for name, _ in (*model.named_modules(), *model.named_parameters())}
        kept = [name for name in _listed(options.get("keep_fp32")) if name in known]
        return _launch_options.of_weights(options) | {"keep_fp32": kept}

    @property
    def updates_in_backward(self) -> bool:
        return self._own.get("update_in_backward") is True

    def scheduler_for(self, optimizer: Any, steps: int) -> Any:
        """None if the config names none."""
        self._match("scheduler.params.total_num_steps", steps, "the number of steps")
        warmup = max(1, self._args.get_warmup_steps(steps))
        self._match("scheduler.params.warmup_num_steps", warmup, "warmup_steps")
        return self.make_scheduler(optimizer)
