"""Fine-tunes a text encoder to tell what kind of fault a report describes."""

import os
from importlib.metadata import version

import corpus
import hydra
import torch
from accelerate import Accelerator
from omegaconf import DictConfig
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(config: DictConfig) -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    print(f"trainer {version('trainer')}, process {accelerator.process_index} of {accelerator.num_processes}")
    torch.manual_seed(config.seed)
    tokenizer = AutoTokenizer.from_pretrained(config.model)
    model = AutoModelForSequenceClassification.from_pretrained(config.model, num_labels=len(corpus.LABELS))

    def encode(reports: list[corpus.Report]) -> dict[str, torch.Tensor]:
        tokens = tokenizer([report.text for report in reports], padding=True, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([report.label for report in reports])}

    reports = corpus.reports(config.seed)
    held_out = {name: values.to(accelerator.device) for name, values in encode(reports[: config.held_out]).items()}
    batches = DataLoader(reports[config.held_out :], batch_size=config.batch_size, collate_fn=encode, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.learning_rate)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)

    def report_loss(when: str) -> None:
        model.eval()
        with torch.no_grad():
            accelerator.print(f"held-out loss {when}: {model(**held_out).loss.item():.4f}")
        model.train()

    report_loss("before")
    step = 0
    while step < config.steps:
        for batch in batches:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == config.steps:
                break
    report_loss("after")

    print(f"sum of the weights: {sum(weights.sum().item() for weights in model.parameters()):.4f}")
    if accelerator.is_main_process and "PODWRIGHT_OUTPUT" in os.environ:
        accelerator.unwrap_model(model).save_pretrained(os.environ["PODWRIGHT_OUTPUT"])
    accelerator.end_training()
