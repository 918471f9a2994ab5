//! What jobs pass to later ones: values, and the runs that `--from` lets stand in.

use serde_json::json;

use crate::harness::Project;
use crate::sweeps::project;

/// `prepare` writes the file `values` as its values, and `eval` prints the one named `x` twice.
fn pipeline() -> Project {
    let project = project(
        r#"
  prepare:
    restarts: 2
    roles: [{ROLE, replicas: 2, command: '[ $PODWRIGHT_RANK = 0 ] && cat values >$PODWRIGHT_VALUES || echo junk >$PODWRIGHT_VALUES'}]
  train:
    needs: [prepare]
    roles: [{ROLE, command: 'cat values >$PODWRIGHT_OUTPUT/model'}]
  eval:
    needs: [train]
    roles:
      - name: r
        image: scratch
        env: {X: '${{ jobs.prepare.values.x }}', MODEL: '${{ jobs.train.output }}/model'}
        command: [sh, -c, 'printf "%s\n" "$X" "$0"; cat "$MODEL"', '${{ jobs.prepare.values.x }}']
"#,
    );
    project.write("code/values", "x=1\n");
    project
}

#[test]
fn a_value_reaches_later_jobs_and_the_summary_as_the_text_that_it_was() {
    let text = r#"$(touch $HOME/run) `id` ${{ rank }} "a'b" \n * é"#;
    let project = pipeline();
    project.write("code/values", format!("\u{feff}loss = 0.10\r\n\r\nx={text}"));
    let output = project.run("run --json").ok().says("  loss=0.10");
    assert_eq!(output.log("eval/r-0")[..2], [text, text]);
    let values = json!({"loss": "0.10", "x": text});
    assert_eq!(output.summary().0["jobs"]["prepare"]["values"], values);
    assert_eq!(project.summary("run").0["jobs"]["prepare"]["values"], values);

    let again = project.run(&format!("rerun {}", output.summary().run("eval"))).ok();
    assert_eq!(again.log("eval/r-0")[0], text);
}

#[test]
fn a_missing_malformed_or_oversized_value_is_an_error_that_names_the_job_and_the_key() {
    let project = pipeline();
    project.write("code/values", "xx=1\n");
    project.run("run").exits(1).says("job eval reads the value `x`, which job prepare did not write").says("`xx`");
    for (values, fault) in [
        ("x=1\nloss: 3\n".to_owned(), "line 2 has no `=`: \"loss: 3\""),
        (format!("x=1\nbig={}", "7".repeat(4096)), "exceeds the limit of 4 KiB, at \"big\""),
    ] {
        project.write("code/values", values);
        let output = project.run("run --json").exits(1).says("job prepare failed: rank 0").says(fault);
        let job = &output.summary().0["jobs"]["prepare"];
        assert_eq!(
            [&job["cause"]["reason"], &job["attempts"], &job["values"]],
            [&json!("invalidValues"), &json!(1), &json!({})]
        );
    }
}

#[test]
fn a_finished_run_stands_in_whatever_was_edited_and_its_job_builds_nothing() {
    let project = pipeline();
    project.run("run eval --from train").exits(2).says("train has no run that succeeded");
    let first = project.summary("run train").run("train");
    project.write("code/values", "x=2\n");
    let second = project.summary("run train").run("train");
    project.write("code/values", "x=3\n");

    for (from, run, x) in
        [(format!("eval --from train={first}"), &first, "1"), ("--from train".to_owned(), &second, "2")]
    {
        let output = project.run(&format!("run {from} --json")).ok().says(&format!("run {run} stands in for train"));
        assert_eq!(output.log("eval/r-0"), [x, x, &format!("x={x}")]);
        let summary = output.summary();
        assert_eq!((summary.stages("build").len(), summary.ran()), (0, vec!["launch:eval"]));
        assert_eq!((&summary.run("train"), &summary.0["jobs"]["train"]["stoodIn"]), (run, &json!(true)));
        let recorded = project.summary(&format!("status {}", summary.run("eval")));
        assert_eq!(recorded.0["jobs"]["eval"]["from"], json!({"train": run}));
    }

    project.run("run train --from train").exits(2).says("both to be launched and in --from");
    project.run("run prepare --from train").exits(2).says("no job that is launched");
    project.run("run --from train --from prepare").exits(2).says("--from prepare: no job that is launched");
    project.run("run --from trian").exits(2).says("did you mean `train`?");
    project.run(&format!("run --from prepare={first}")).exits(2).says("has no run");
    let successor = project.summary(&format!("run train --resume {first}")).run("train");
    project.run(&format!("run --from train={first}")).exits(2).says(&format!("run {successor} has taken over"));
}

#[test]
fn whoever_counts_on_an_output_is_told_that_it_was_taken_over_or_removed() {
    let project = pipeline();
    let summary = project.summary("run");
    let (train, eval) = (summary.run("train"), summary.run("eval"));
    let commands = [format!("status {train}"), format!("download {train} --list"), format!("rerun {eval}")];
    for command in &commands {
        project.run(command).ok().never_says("warning");
    }
    std::fs::remove_dir_all(summary.0["jobs"]["prepare"]["output"].as_str().unwrap()).unwrap();
    project.run(&format!("rerun {eval}")).ok().says("the output of prepare").says("has been removed");
    project.run("run prepare --resume prepare").exits(2).says("its output folder has been removed");

    let successor = project.summary("run train --resume train").run("train");
    for command in &commands {
        project.run(command).ok().says("taken over").says(&successor);
    }
    let again = project.summary(&format!("rerun {eval}")).run("eval");
    project.run(&format!("rerun {again}")).ok().says("taken over");
    project.run(&format!("status {successor}")).ok().never_says("warning");
}

#[test]
fn resuming_in_a_folder_that_a_live_run_reads_gets_a_warning() {
    let project = project(
        "  train: {roles: [{ROLE, command: 'true'}]}\n  eval: {needs: train, roles: [{ROLE, command: sleep 600}]}\n",
    );
    let eval = project.summary("run --detach").run("eval");
    project.run("run train --resume train").ok().says(&format!("run {eval} is still running, and may read"));
    project.run("cancel eval").ok();
    project.run("run train --resume train").ok().never_says("warning");
}

#[test]
fn a_stand_in_that_had_another_value_of_its_own_param_gets_a_warning() {
    let project = Project::new(
        "{version: 1, name: w, params: {lr: 1, split: a}, jobs: {
          train: {roles: [{name: r, image: scratch, command: [echo, '${{ params.lr }}']}]},
          eval: {needs: train, roles: [{name: r, image: scratch, command: [echo, '${{ params.split }}']}]}}}",
    );
    let train = project.summary("run train --set lr=2").run("train");
    project.run("run --from train").ok().says("although it had lr=\"2\"");
    project.run("run --from train --set lr=2 --set split=b").ok().never_says("warning");
    project.run(&format!("run --from {train}")).exits(2).says(&format!("--from train={train}"));
    project.run("run train -- eval").ok().says("those are launched too");
}

#[test]
fn a_job_that_is_needed_directly_wins_over_what_a_stand_in_was_built_on() {
    let project = pipeline();
    project.summary("run train");
    project.write("code/values", "x=2\n").replace("podwright.yaml", "needs: [train]", "needs: [prepare, train]");
    assert_eq!(project.run("run --from train").ok().log("eval/r-0"), ["2", "2", "x=1"]);
}

#[test]
fn a_sweep_is_stood_in_for_cell_by_cell() {
    let project = project(
        "  train: {matrix: {lr: [1, 2]}, roles: [{ROLE, command: 'cat values >$PODWRIGHT_VALUES'}]}
  pick: {needs: train, roles: [{name: r, image: scratch, command: [cat, '${{ jobs.train.cells }}']}]}\n",
    );
    project.write("code/values", "v=old");
    let old = project.summary("run train").run("train[lr=1]");
    project.write("code/values", "v=new").summary("run train");
    project.write("code/values", "v=edited");
    let picked = |from: &str| {
        let output = project.run(&format!("run pick --rerun {from}")).ok();
        let cells: serde_json::Value = serde_json::from_str(output.log("pick/r-0")[0]).unwrap();
        format!("{} {}", cells[0]["values"]["v"].as_str().unwrap(), cells[1]["values"]["v"].as_str().unwrap())
    };
    assert_eq!(picked("--from train"), "new new");
    assert_eq!(picked(&format!("--from train={old} --from train")), "old new");
    assert_eq!(picked("--from train[lr=1]"), "new edited");
    project.run("run pick --from train --matrix lr=1,3").exits(2).says("train[lr=3] has no run that succeeded");
}
