"""The cases for halay.transformers.Trainer. harness.py describes the arguments."""

import os
import signal

import peft
import pytest
import torch
import transformers
from harness import BATCH, IS_PLAIN, OTHER_FOLDER, SIZE, count_reads, expect_class, run_cases

if IS_PLAIN:
    from transformers import Trainer
else:
    from halay.transformers import Trainer

READS = count_reads()
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in transformers.TrainingArguments.__dataclass_fields__
)


def rows(count):
    """The rows have unequal numbers of labels, so that only a mean over all tokens is right."""
    tokens = torch.randint(50, (count, 12), generator=torch.Generator().manual_seed(count))
    pairs = zip(tokens, range(count))
    return [
        {"input_ids": row, "labels": row.where(torch.arange(12) > i % 9, -100)} for row, i in pairs
    ]


def language_model(seed=None):
    # All other ranks must take rank 0's weights.
    rank = int(os.environ.get("RANK") or os.environ.get("HALAY_RANK", 0))
    torch.manual_seed(rank if seed is None else seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **layers))


def make_trainer(name, model=None, given=None, **options):
    defaults = {"max_steps": 6, "learning_rate": 0.01, "adam_epsilon": 1e-5, "weight_decay": 0.1}
    defaults |= {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": 2}
    defaults |= {"average_tokens_across_devices": True}
    defaults |= {"logging_steps": 1, "save_steps": 3, "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments(name, **defaults | options)
    model = model or language_model()
    trainer = Trainer(model, args, **{"train_dataset": rows(48)} | (given or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(trainer, is_fused=True, may_read=False, **keywords):
    READS.clear()
    trainer.train(**keywords)
    expect_class(trainer.optimizer.optimizer, is_fused)
    assert not READS or may_read or not is_fused
    logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    results = {key: torch.tensor([one[key] for one in logs]) for key in ("grad_norm", "loss")}
    return dict(trainer.model.state_dict()) | results


def clipping(name):
    return train(make_trainer(name, max_grad_norm=0.1))


def accumulation_and_resume(name):
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0, "use_cpu": True}
    unbroken = train(make_trainer(name, **options))
    for folder in (name, OTHER_FOLDER / name):
        if SIZE > 1:
            torch.distributed.barrier()
        trainer = make_trainer("resumed", **options)
        resumed = train(trainer, resume_from_checkpoint=f"{folder}/checkpoint-3")
        tolerance = 0 if folder == name else 1e-4
        torch.testing.assert_close(resumed, unbroken, atol=tolerance, rtol=tolerance)
    return unbroken


def lora_with_checkpointing(name):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = language_model()
    model.enable_input_require_grads()
    return train(make_trainer(name, peft.get_peft_model(model, config), **{CHECKPOINTING: True}))


def bf16(name):
    trainer, types = make_trainer(name, bf16=True, use_cpu=True, optim="sgd"), set()
    trainer.model.lm_head.register_forward_hook(lambda *hook: types.add(hook[2].dtype))
    start = language_model(seed=0).state_dict()
    results = train(trainer)
    assert types == {torch.bfloat16}
    # A loose tolerance on the weights themselves would hide a wrong step.
    return results | {key: 1000 * (results[key] - start[key]) for key in start}


def loss_scale(name, optim="adamw_torch"):
    """Accelerate makes a GradScaler only on GPUs. This one overflows in the first steps."""
    trainer = make_trainer(name, optim=optim, max_grad_norm=0.1, use_cpu=True)
    accelerator = trainer.accelerator
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-20)
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.model.lm_head.weight.register_hook(lambda grad: grad / (grad.abs().max() < 500))
    results = train(trainer, may_read=True)
    assert trainer.lr_scheduler.last_epoch == (6 if "fused" in optim else 5)
    return results | {"grad_norm": results["grad_norm"][1:]}


def loss_scale_in_the_step(name):
    return loss_scale(name, "adamw_torch_fused")


def optimizer_of_some_parameters(name):
    """The clip still covers the whole model."""
    model = language_model()
    given = {"optimizers": (torch.optim.SGD(model.lm_head.parameters(), lr=0.5), None)}
    return train(make_trainer(name, model, given, max_grad_norm=0.1), may_read=True)


def unfused_optimizer(name):
    train(make_trainer(name, optim="adagrad"), is_fused=False)
    if SIZE > 1:
        torch.distributed.barrier()
    trainer = make_trainer("resumed", optim="adagrad")
    return train(trainer, is_fused=False, resume_from_checkpoint=f"{name}/checkpoint-3")


def own_optimizer_and_scheduler(name):
    model = language_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    given = {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))}
    trainer = make_trainer(name, model, given)
    train(trainer)
    results = train(trainer)
    assert len(steps) == 12
    return results


def evaluation(name):
    given = {"eval_dataset": rows(7), "compute_metrics": lambda p: {"rows": len(p.predictions)}}
    options = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    trainer = make_trainer(name, given=given, **options)
    results = train(trainer)
    assert trainer.evaluate()["eval_rows"] == 7
    return results | {"predictions": torch.tensor(trainer.predict(rows(7)).predictions)}


def buffers(name):
    model = language_model()
    model.register_buffer("sum", torch.zeros((), dtype=torch.int64))
    rank = int(os.environ.get("RANK", 0))
    model.lm_head.register_forward_pre_hook(lambda *_: (model.sum.add_(rank + 1), None)[1])
    return train(make_trainer(name, model))


def sigterm(name):
    class Signal(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2 and args.process_index == SIZE - 1:
                manager = signal.getsignal(signal.SIGTERM).__self__
                manager.is_checkpoint_requested = True

    trainer = make_trainer(name, given={"callbacks": [Signal]}, enable_jit_checkpoint=True)
    trainer.callback_handler.callbacks.sort(key=lambda one: not isinstance(one, Signal))
    trainer.train()
    assert trainer.state.global_step == 2
    if SIZE > 1:
        torch.distributed.barrier()
    results = train(make_trainer("resumed"), resume_from_checkpoint=f"{name}/checkpoint-2")
    return {key: value for key, value in results.items() if key not in ("loss", "grad_norm")}


def refusals(name):
    for feature, change in (
        []
        if IS_PLAIN
        else [
            ("DeepSpeed", {"deepspeed": "config.json"}),
            ("FSDP", {"fsdp": True}),
            ("optim='lomo'", {"optim": transformers.training_args.OptimizerNames.LOMO}),
        ]
    ):
        args = transformers.TrainingArguments(name)
        vars(args).update(change)
        with pytest.raises(ValueError, match=f"cannot work with {feature}"):
            Trainer(language_model(), args)
    return {}


CASES = [clipping, accumulation_and_resume, lora_with_checkpointing, bf16, loss_scale]
CASES += [loss_scale_in_the_step, optimizer_of_some_parameters]
CASES += [unfused_optimizer, own_optimizer_and_scheduler, evaluation, buffers, sigterm, refusals]

if __name__ == "__main__":
    run_cases({case.__name__: case for case in CASES})
