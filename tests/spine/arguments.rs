//! The words after `--`.

use crate::harness::{Project, Running};

const WORDS: [&str; 7] = ["--lr=0.1", "two words", "it's \"$HOME\"", "$(echo ran); `echo ran`", "${{ rank }}", "", "*"];

#[test]
fn the_words_arrive_as_typed_in_every_kind_of_command() {
    let project = Project::new(
        r#"
version: 1
name: test
jobs:
  first: {roles: [{name: r, image: scratch, command: [printf, '<%s>\n', needed]}]}
  job:
    needs: [first]
    defaults: {image: scratch}
    roles:
      - {name: list, command: [printf, '<%s>\n']}
      - {name: text, command: "true && printf '<%s>\\n' # all of them\n"}
      - {name: expression, command: "printf '%.0s' ${{ rank }}; printf '<%s>\\n' ${{ role }}"}
      - {name: bash, command: [bash, -ec, "printf '<%s>\\n'"]}
      - {name: placed, command: "printf '<%s>\\n' \"$@\" | cat"}
      - {name: helper, helper: true, command: [sleep, "600"]}
"#,
    );
    let output = Running::start(project.command("run job --").args(WORDS)).finish().ok();
    let expected = WORDS.map(|word| format!("<{word}>"));
    for role in ["list", "text", "bash", "placed"] {
        assert_eq!(output.log(&format!("job/{role}-0")), expected, "{role}");
    }
    assert_eq!(output.log("job/expression-0")[0], "<expression>");
    assert_eq!(output.log("job/expression-0")[1..], expected);
    assert_eq!(output.log("first/r-0"), ["<needed>"]);
    assert!(output.log("job/helper-0").is_empty());
}

#[test]
fn other_words_give_another_run_and_names_of_jobs_select_them() {
    let project = Project::new(
        "version: 1\nname: test\njobs:
  a: {roles: [{name: r, image: scratch, command: echo a}]}
  b: {roles: [{name: r, image: scratch, command: echo b}]}
  c: {roles: [{name: r, image: scratch, command: echo c | cat}]}",
    );
    let output = project.run("run a -- b").ok();
    assert_eq!([output.log("a/r-0"), output.log("b/r-0"), output.log("c/r-0")], [vec!["a"], vec!["b"], vec![]]);
    assert_eq!(project.run("run a -- b x").ok().log("a/r-0"), ["a b x"]);
    assert_eq!(project.run("run --json a -- b x").ok().summary().results("launch"), ["cached"]);
    project.run("plan a -- b y").ok().says("r-0's command changed");
    project.run("run -- x").exits(2).says("no job is named to take them");
    project.run("run c -- x").exits(2).says("no clear place").says("\"$@\"");
}
