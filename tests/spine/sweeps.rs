//! Jobs with a `matrix`: which cells are launched, when, and how they are shown.

use podwright_registry_mock::Registry;
use serde_json::{Value, json};

use crate::harness::{Project, eventually};
use crate::{go, live_runs};

/// `jobs` are the lines under `jobs`, in which `ROLE` stands for the keys that every role has.
pub(crate) fn project(jobs: &str) -> Project {
    let role = "name: r, image: scratch, workspaces: [code]";
    let project = Project::new(&format!(
        "version: 1\nname: test\nworkspaces: {{code: {{path: code}}}}\njobs:\n{}",
        jobs.replace("ROLE", role)
    ));
    project.write("code/main.sh", "");
    project
}

/// The job `train`, which runs the script with `$LR`.
fn sweep(keys: &str, script: &str) -> Project {
    let project = project(&format!(
        "  train: {{{keys}, roles: [{{ROLE, command: [sh, main.sh], env: {{LR: '${{{{ matrix.lr }}}}'}}}}]}}\n"
    ));
    project.write("code/main.sh", script);
    project
}

/// Notes its start, and ends once the test has made `$HOME/go` or `$HOME/go-$LR`.
const WAIT: &str = r#"echo "$LR" >>"$HOME/started"; until [ -e "$HOME/go" -o -e "$HOME/go-$LR" ]; do sleep 0.02; done"#;

fn started(project: &Project) -> Vec<String> {
    let text = std::fs::read_to_string(project.outside("home/started")).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

fn wait_for_starts(project: &Project, count: usize) -> Vec<String> {
    eventually("the cells' starts", || Some(started(project)).filter(|cells| cells.len() >= count))
}

#[test]
fn a_value_stays_as_typed_and_only_a_new_one_launches() {
    let project = sweep("matrix: {seed: [1], lr: [1e-3, 0.10]}", "echo \"lr is $LR\"");
    let output = project.run("run --json").ok();
    assert_eq!(output.log("train[lr=0.10,seed=1]/r-0"), ["lr is 0.10"]);
    let first = output.summary();
    assert_eq!(first.0["jobs"]["train[lr=1e-3,seed=1]"]["matrix"], json!({"lr": "1e-3", "seed": "1"}));
    assert!(first.run("train[lr=1e-3,seed=1]").starts_with("test-train-"));

    project.replace("podwright.yaml", "{seed: [1], lr: [1e-3, 0.10]}", "{lr: [0.10, 1e-3], seed: 1}, maxParallel: 1");
    assert_eq!(project.summary("run").ran(), [""; 0]);
    project.replace("podwright.yaml", "{lr: [0.10, 1e-3], seed: 1}", "[{lr: 1e-3, seed: 1}, {seed: 1, lr: 0.10}]");
    assert_eq!(project.summary("run").ran(), [""; 0]);
    assert_eq!(project.summary("run --matrix lr=0.10,0.1").ran(), ["launch:train[lr=0.1,seed=1]"]);
    assert_eq!(project.summary("run train[seed=1,lr=0.10] --rerun").ran(), ["launch:train[lr=0.10,seed=1]"]);
    assert_eq!(project.summary("run train --rerun").ran().len(), 2);

    project.run("run --matrix rl=1").exits(2).says("--matrix names `rl`").says("did you mean `lr`?");
    project.run("run --matrix lr=1,,2").exits(2).says("has an empty value");
    project.run("run --matrix lr=1 --matrix lr=2").exits(2).says("names `lr` twice");
    project.run("run train[lr=7]").exits(2).says("there is no cell");
}

#[test]
fn a_failed_cell_skips_what_needs_it_and_stops_no_other() {
    let project = project(
        r#"
  train:
    matrix: {lr: [1, 2, 3]}
    maxParallel: 1
    roles: [{ROLE, command: 'echo ${{ matrix.lr }} >$PODWRIGHT_OUTPUT/lr; [ ${{ matrix.lr }} != 1 -o -e $HOME/go ]'}]
  eval:
    needs: [train]
    matrix: {lr: [1, 2, 3], set: [a]}
    roles: [{ROLE, command: 'echo "saw=$(cat ${{ jobs.train.output }}/lr)" >$PODWRIGHT_VALUES'}]
  report:
    needs: [eval]
    roles: [{ROLE, command: [cat, '${{ jobs.eval.cells }}', '${{ jobs.train.cells }}']}]
"#,
    );
    let output = project.run("run --json").exits(1).says("job train[lr=1] failed");
    assert_eq!(output.summary().results("launch"), ["failed", "ran", "ran", "skipped", "ran", "ran", "skipped"]);
    let table: Vec<Vec<&str>> = output
        .stderr
        .lines()
        .skip_while(|line| *line != "eval:")
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(table[1], ["lr", "set", "STATE", "TOOK", "saw", "RUN"]);
    assert_eq!(
        (&table[2][..], &table[3][..3], table[3][4]),
        (&["1", "a", "skipped"][..], &["2", "a", "succeeded"][..], "2")
    );

    go(&project);
    let output = project.run("run --json").ok();
    let summary = output.summary();
    assert_eq!(summary.ran(), ["launch:train[lr=1]", "launch:eval[lr=1,set=a]", "launch:report"]);
    let files: Vec<Value> = output.log("report/r-0").iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    let job = &summary.0["jobs"]["eval[lr=3,set=a]"];
    let expected = json!({
        "name": "eval[lr=3,set=a]", "matrix": {"lr": "3", "set": "a"}, "values": {"saw": "3"},
        "run": job["run"], "output": job["output"],
    });
    assert_eq!((&files[0][2], files[1].as_array().unwrap().len()), (&expected, 3));

    project.replace("podwright.yaml", "[1, 2, 3]", "[3, 1, 2]");
    assert_eq!(project.summary("run").ran(), [""; 0]);
}

#[test]
fn max_parallel_holds_and_counts_the_cells_that_an_earlier_command_left_running() {
    let project = sweep("matrix: {lr: [1, 2, 3, 4, 5]}, maxParallel: 2", WAIT);
    project.run("run --detach").exits(2).says("`podwright submit`");
    project.summary("run --detach --matrix lr=4,5");
    let mut running = project.spawn("run --json");
    running.wait_for("launch:train[lr=4]: it is already running").wait_for("launch:train[lr=5]: it is already");
    assert_eq!((wait_for_starts(&project, 2).len(), live_runs(&project).len()), (2, 2));

    std::fs::write(project.outside("home/go-5"), "").unwrap();
    assert_eq!((wait_for_starts(&project, 3).len(), live_runs(&project).len()), (3, 2));
    let summary = running.signal("INT").finish().exits(130).summary();
    assert_eq!(summary.results("launch").iter().filter(|result| **result == "skipped").count(), 2);
    assert_eq!(started(&project).len(), 3);
    go(&project);
    project.summary("run");
}

#[test]
fn cells_that_wait_start_in_the_order_of_the_matrix() {
    let project = sweep("matrix: {lr: [9, 3, 7, 1, 8, 2, 6, 4]}, maxParallel: 1", WAIT);
    go(&project);
    project.summary("run");
    assert_eq!(started(&project).concat(), "93718264");
}

#[test]
fn replace_and_resume_touch_only_their_own_cell() {
    let project = sweep("matrix: {lr: [1, 2]}", WAIT);
    let old = project.summary("run --detach");
    project.write("code/main.sh", format!("{WAIT} # edited"));
    let new = project.run("run train[lr=1] --detach --replace --json").ok();
    let new = new.says("--replace leaves 1 live run of other cells alone, such as train[lr=2]").summary();
    let mut live = live_runs(&project);
    live.sort();
    let mut expected = [new.run("train[lr=1]"), old.run("train[lr=2]")];
    expected.sort();
    assert_eq!(live, expected);

    go(&project);
    project.summary(&format!("wait {}", new.run("train[lr=1]")));
    project.summary(&format!("wait {}", old.run("train[lr=2]")));
    let resumed = project.summary(&format!("run --resume {}", old.run("train[lr=2]")));
    assert_eq!(resumed.ran(), ["launch:train[lr=2]"]);
    assert_eq!(resumed.0["jobs"]["train[lr=2]"]["output"], old.0["jobs"]["train[lr=2]"]["output"]);
}

#[test]
fn plan_and_graph_fold_the_cells_that_fare_alike() {
    let project = sweep("matrix: {lr: [1], seed: [1]}", "");
    project.summary("run");
    let seeds: Vec<String> = (1..=500).map(|seed| seed.to_string()).collect();
    let matrix = format!("--matrix seed={}", seeds.join(","));
    for command in ["plan", "graph", "graph --format dot", "graph --format mermaid"] {
        let output = project.run(&format!("{command} {matrix}")).ok();
        let output = output.says("launch:train (499 cells)").says("launch:train[lr=1,seed=1]");
        assert!(output.stdout.lines().count() < 12, "{}", output.stdout);
    }
    project.run(&format!("plan --verbose {matrix}")).ok().says("launch:train[lr=1,seed=499]");
    assert_eq!(project.summary(&format!("plan {matrix}")).stages("launch").len(), 500);
    project.run(&format!("validate {matrix}")).ok().says("train (500 cells)");
}

#[test]
fn many_failed_cells_are_explained_by_the_first_few() {
    let output = sweep("matrix: {lr: [1, 2, 3, 4, 5, 6]}", "exit 3").run("run").exits(1);
    assert_eq!(output.says("3 more cells of train failed").stderr.matches("exited with code 3").count(), 3);
}

#[test]
fn a_thousand_cells_cost_the_registry_no_more_than_one() {
    let requests_for = |cells: usize| {
        let registry = Registry::start();
        let values: Vec<String> = (0..cells).map(|value| value.to_string()).collect();
        let project = sweep(&format!("matrix: {{lr: [{}]}}", values.join(", ")), "");
        let summary = project.summary(&format!("build --registry {}/images", registry.host()));
        assert_eq!(summary.0["jobs"].as_object().unwrap().len(), cells);
        assert!(summary.ran().ends_with(&["build:code", "patch:train/r", "push:train/r"]), "{:?}", summary.ran());
        assert_eq!((summary.stages("build").len(), summary.stages("push").len()), (1, 1));
        registry.requests().iter().filter(|request| request.method == "PUT").count()
    };
    assert_eq!(requests_for(1000), requests_for(1));
}

#[test]
fn render_labels_a_cell_and_shows_where_a_value_will_be() {
    let registry = Registry::start();
    let project = project(
        "  train: {matrix: {lr: ['a b', 2]}, roles: [{ROLE, command: [x]}]}
  eval: {needs: train, matrix: {lr: [2]}, roles: [{ROLE, command: [x, '${{ jobs.train.values.loss }}']}]}\n",
    );
    let summary = project.summary(&format!("render --registry {}/images", registry.host()));
    let pods: Vec<&Value> = summary.0["objects"].as_array().unwrap().iter().filter(|it| it["kind"] == "Pod").collect();
    let label =
        |pod: usize, name: &str| pods[pod]["metadata"]["labels"][format!("podwright.io/{name}")].as_str().unwrap();
    assert_eq!([label(0, "job"), label(1, "job"), label(2, "job")], ["train", "train", "eval"]);
    assert!(label(0, "cell") != label(1, "cell") && label(0, "run") != label(1, "run"));
    assert_eq!(pods[2]["spec"]["containers"][0]["command"], json!(["x", "<jobs.train.values.loss>"]));
}
