//! Trains with a library on top of PyTorch, on any backend that has images.

use std::collections::HashSet;

use serde_json::json;

use super::{Output, Project};

/// Each process starts from other weights and sees other data, so they end equal only if they train together.
pub const LIGHTNING: &str = r#"
import os, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, _):
        return (self.layer(batch) - 1).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

model = Model()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", max_epochs=2, barebones=True,
    num_nodes=int(os.environ["PET_NNODES"]), devices=int(os.environ["PET_NPROC_PER_NODE"]),
)
trainer.fit(model, torch.utils.data.DataLoader(torch.rand(16, 2), batch_size=2))
os.write(1, f"process {trainer.global_rank} of {trainer.world_size} has weights {model.layer.weight.tolist()}\n".encode())
"#;

/// Two ranks that run `script` with `package` installed.
pub fn training_project(package: &str, script: &str) -> Project {
    let role = json!({
        "name": "worker", "replicas": 2, "image": "{bases}/torch:1", "workspaces": ["code"],
        "processes": "${{ params.processes }}", "command": "LAUNCHER train.py",
    });
    let workflow = json!({
        "version": 1, "name": package, "params": {"processes": 1},
        "workspaces": {"code": {"path": "code", "python": {"provided": ["torch", "numpy"]}}},
        "jobs": {"train": {"framework": "torch", "timeout": "5m", "roles": [role]}},
    });
    let project = Project::new(&workflow.to_string());
    project.write("code/requirements.txt", package).write("code/train.py", script);
    project
}

/// `launchers` are commands, each with the number of processes that it starts in a rank.
pub fn assert_each_launcher_trains(project: &Project, launchers: &[(&str, usize)]) {
    let workflow = project.read("podwright.yaml");
    for &(launcher, processes) in launchers {
        project.write("podwright.yaml", workflow.replace("LAUNCHER", launcher));
        let output = project.run(&format!("run --set processes={processes}")).ok();
        let ranks: Vec<usize> = (0..2 * processes).collect();
        assert_same_weights(&output, &[("worker-0", &ranks[..processes]), ("worker-1", &ranks[processes..])]);
    }
}

#[track_caller]
pub fn assert_same_weights(output: &Output, processes: &[(&str, &[usize])]) {
    let mut weights = HashSet::new();
    let world: usize = processes.iter().map(|(_, ranks)| ranks.len()).sum();
    for (pod, ranks) in processes {
        for rank in *ranks {
            let start = format!("process {rank} of {world} has weights ");
            weights.insert(
                output
                    .log(&format!("train/{pod}"))
                    .iter()
                    .find_map(|line| line.strip_prefix(&start))
                    .expect(&start)
                    .to_owned(),
            );
        }
    }
    assert_eq!(weights.len(), 1, "{weights:?}");
}
