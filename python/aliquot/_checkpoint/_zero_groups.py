"""Whether a parameter group that DeepSpeed saved is of the program's optimizer, and its settings.

A checkpoint does not name the optimizer's class, but the names of its settings tell the classes
apart. DeepSpeed's own optimizers are first put in the terms of those that stand in for them.
"""

from typing import Any

from torch.optim import Optimizer

# They choose among kernels or list the members, and stay as the program has them.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
# A group has these only if its optimizer's update rule does.
_OF_A_RULE = {
    *("betas", "eps", "amsgrad", "momentum", "dampening", "nesterov", "alpha", "centered", "rho"),
    *("lr_decay", "momentum_decay", "etas", "lambd", "beta2_decay", "ns_steps", "bounds"),
    *("decoupled_weight_decay", "use_muon"),
}
# Torch's schedulers keep a list under each, with a value for every group.
_BY_GROUP = {
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums"),
    "max_momentums",
}


class MisfitError(Exception):
    """The saved optimizer is not the program's. Its message follows the checkpoint's path."""


def _in_our_terms(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    group = {key: value for key, value in saved.items() if key not in _NOT_SETTINGS}
    if "step" not in own:
        group.pop("step", None)
    if "max_coeff" in group and "max_coeff" not in own:  # FusedLamb
        group["bounds"] = group.pop("min_coeff"), group.pop("max_coeff")
        group.pop("max_grad_norm", None)
    elif "bias_correction" in group and "bias_correction" not in own:  # FusedAdam, DeepSpeedCPUAdam
        if not group.pop("bias_correction"):
            raise MisfitError("is of an Adam without bias correction, which Aliquot lacks")
        group["amsgrad"] = False  # Neither has it, whatever it was given.
    elif "amsgrad" in group and "betas" not in group:  # DeepSpeedCPUAdagrad
        del group["amsgrad"]
        group["lr_decay"] = 0
    # DeepSpeed's Adams, and torch's before 2.6, do not save which kind of decay they have.
    if "amsgrad" in group and "decoupled_weight_decay" in own:
        group.setdefault("decoupled_weight_decay", own["decoupled_weight_decay"])
    return group


def settings_for(own: dict[str, Any], saved: dict[str, Any], optimizer: str) -> dict[str, Any]:
    """What the group `own` takes from `saved`. `optimizer` names its class."""
    group = _in_our_terms(saved, own)
    if differing := sorted((group.keys() ^ own.keys()) & _OF_A_RULE):
        whose = "has" if differing[0] in own else "lacks"
        raise MisfitError(
            f"is of another optimizer than {optimizer}, which {whose} the setting {differing[0]!r}"
        )
    decoupled = group.pop("decoupled_weight_decay", None)
    if group.get("weight_decay") and decoupled != own.get("decoupled_weight_decay"):
        kind = "decoupled, as AdamW's" if decoupled else "added to the gradient, as Adam's"
        raise MisfitError(
            f"is of another optimizer than {optimizer}: its weight decay is {kind} is"
        )
    return group


def state_names(saved: dict[str, Any]) -> dict[str, str]:
    """The entries of a group's state that have other names in the optimizer that stands in."""
    return {"exp_avg_sq": "sum"} if "amsgrad" in saved and "betas" not in saved else {}


def with_empty_groups(state: Any, optimizer: Optimizer) -> Any:
    """A scheduler's state_dict, with values for the groups that DeepSpeed had dropped."""
    kept = [bool(group["params"]) for group in optimizer.param_groups]
    if isinstance(state, list):  # The schedulers within a SequentialLR.
        return [with_empty_groups(each, optimizer) for each in state]
    if type(state) is not dict:
        return state
    result = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            result[key] = with_empty_groups(value, optimizer)
        elif key in _BY_GROUP and isinstance(value, list) and len(value) == sum(kept):
            rest = iter(value)
            result[key] = [next(rest) if has_members else value[0] for has_members in kept]
    return result
