//! The warning for `processes` that nothing starts.

use crate::{read, with_job};

fn warnings(framework: &str, role: &str) -> Vec<String> {
    let workflow = read(with_job(&format!("framework: {framework}\nroles: [{{name: r, image: i, {role}}}]")));
    workflow.warnings.into_iter().map(|warning| format!("{}; {}", warning.message, warning.hint)).collect()
}

#[test]
fn plain_python_with_several_processes_gets_one_warning() {
    for command in [
        "[python, train.py]",
        "[/opt/conda/bin/python3.11, -u, -m, trainer, '--rank=${{ rank }}']",
        "[uv, run, python, train.py]",
        "'SEED=1 exec python3 train.py --deepspeed ds.json --out $PODWRIGHT_OUTPUT'",
        r#""python train.py \\\n  --lr 1\n""#,
    ] {
        let found = warnings("torch", &format!("replicas: 3, processes: 8, command: {command}"));
        assert!(matches!(&found[..], [only] if only.contains("8 processes") && only.contains("torchrun")), "{command}");
    }
    let found = warnings("mpi", "replicas: 3, command: [python, solve.py]");
    assert!(matches!(&found[..], [only] if only.contains("3 processes") && only.contains("mpirun")), "{found:?}");
}

#[test]
fn a_command_that_may_start_more_gets_none() {
    for role in [
        "command: [python, train.py], replicas: 2",
        "processes: 8",
        "processes: 8, command: [torchrun, train.py]",
        "processes: 8, command: [python, -m, torch.distributed.run, train.py]",
        "processes: 8, command: [accelerate, launch, train.py]",
        "processes: 8, command: [bash, run.sh]",
        "processes: 8, command: 'python prepare.py && ./launch'",
        "processes: 8, command: 'python spawn.py $PET_NPROC_PER_NODE'",
        "processes: 8, command: [python, train.py], entrypoint: image",
    ] {
        assert_eq!(warnings("torch", role), Vec::<String>::new(), "{role}");
    }
}
