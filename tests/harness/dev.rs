//! What `dev` must do on every backend.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::reach::exec;
use super::{Project, Running, eventually, shell};

/// One job, `job`, whose ranks run `code/main.sh`. `role` holds more of the keys of their role, `rank`.
pub fn project(image: &str, mut role: Value, script: &str) -> Project {
    let defaults =
        json!({"name": "rank", "replicas": 2, "image": image, "workspaces": ["code"], "command": ["sh", "main.sh"]});
    for (key, value) in defaults.as_object().unwrap() {
        role.as_object_mut().unwrap().entry(key).or_insert(value.clone());
    }
    let workflow = json!({"version": 1, "name": "test", "workspaces": {"code": {"path": "code"}}, "jobs": {"job": {"roles": [role]}}});
    let project = Project::new(&workflow.to_string());
    project.write("code/main.sh", script);
    project
}

pub fn change_workflow(project: &Project, change: impl FnOnce(&mut Value)) {
    let mut workflow: Value = serde_json::from_str(&project.read("podwright.yaml")).unwrap();
    change(&mut workflow);
    project.write("podwright.yaml", workflow.to_string());
}

pub struct Dev {
    pub running: Running,
    keyboard: PipeWriter,
}

impl Dev {
    pub fn start(project: &Project, flags: &str) -> Self {
        let (input, keyboard) = std::io::pipe().unwrap();
        Self { running: Running::start(project.command(&format!("dev {flags}")).stdin(input)), keyboard }
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> &mut Self {
        self.running.wait_for(text);
        self
    }

    #[track_caller]
    pub fn wait_for_both(&mut self, line: &str) -> &mut Self {
        self.wait_for(&format!("rank-0] {line}")).wait_for(&format!("rank-1] {line}"))
    }

    pub fn press_enter(&mut self) -> &mut Self {
        self.keyboard.write_all(b"\n").unwrap();
        self
    }

    /// What follows `start` in the rank's latest line that has it.
    pub fn last(&self, rank: usize, start: &str) -> Option<String> {
        let prefix = format!("rank-{rank}] {start} ");
        self.running.printed().lines().rev().find_map(|line| Some(line.split_once(&prefix)?.1.to_owned()))
    }

    #[track_caller]
    pub fn never_said(&mut self, text: &str) -> &mut Self {
        assert!(!self.running.printed().contains(text), "{text:?} was printed");
        self
    }

    #[track_caller]
    pub fn interrupt(&mut self) {
        self.running.signal("INT").finish().exits(130);
    }
}

/// Rank 1 is slow to stop, and each rank leaves a daemon behind. A rank says so if it meets either.
pub const STUBBORN: &str = r#"
[ -e /proc/$(cat daemon 2>/dev/null || echo none) ] && echo "a daemon survived"
[ -e "$PODWRIGHT_OUTPUT/stopping" ] && echo "met the last attempt"
(setsid sh -c 'trap "" TERM; echo $$ > daemon; exec sleep 600' &)
until [ -e /proc/$(cat daemon 2>/dev/null || echo none)/status ] && [ -s daemon ]; do sleep 0.05; done
[ $PODWRIGHT_RANK = 0 ] || trap 'sleep 0.5; rm "$PODWRIGHT_OUTPUT/stopping"; exit' TERM
echo $PODWRIGHT_ATTEMPT >> attempts
echo "says $(cat word) ${GREETING:-} $* after $(echo $(cat attempts))"
[ $PODWRIGHT_RANK = 0 ] || { sleep 0.3; touch "$PODWRIGHT_OUTPUT/stopping"; echo armed $PODWRIGHT_ATTEMPT; }
[ "$(cat word)" != crash ] || [ $PODWRIGHT_RANK = 0 ] || { rm "$PODWRIGHT_OUTPUT/stopping"; exit 7; }
sleep 600 & wait
"#;

/// For a project of `STUBBORN` that has an output folder. Leaves `dev` running, on new ranks.
pub fn check_loop(project: &Project) -> Dev {
    project.write("code/word", "one");
    let mut dev = Dev::start(project, "");
    dev.wait_for_both("says one   after 1").wait_for("armed 1");

    project.write("code/word", "two");
    dev.wait_for_both("says two   after 1 2").wait_for("attempt 2: /ws/code/word changed").wait_for("armed 2");
    dev.press_enter().wait_for_both("says two   after 1 2 3").wait_for("armed 3");
    project.write("code/word", "crash");
    dev.wait_for("attempt 4 failed: rank 1 (rank-1) exited with code 7");

    let workflow = project.read("podwright.yaml");
    project.write("podwright.yaml", workflow.replace("replicas", "replicsa"));
    dev.wait_for("the ranks are left as they are");
    project.write("code/word", "three");
    let changed = workflow.replace(r#""main.sh"]"#, r#""main.sh","a $(b)"],"env":{"GREETING":"hello"}"#);
    project.write("podwright.yaml", changed);
    dev.wait_for_both("says three hello a $(b) after 1 2 3 4 5").wait_for("armed 5").never_said("replacing");
    assert_eq!(
        exec(project, "--rank 1", "echo $GREETING $PODWRIGHT_ATTEMPT $(cat word)").ok().stdout,
        "hello 5 three\n"
    );
    project.run("logs job --rank 0").ok().says("says one").says("says three");

    exec(project, "", "echo kept > $PODWRIGHT_OUTPUT/checkpoint").ok();
    change_workflow(project, |workflow| workflow["jobs"]["job"]["roles"][0]["resources"] = json!({"memory": "200Mi"}));
    dev.wait_for("replacing the ranks, because rank-0's `resources` changed")
        .wait_for_both("says three hello a $(b) after 6");
    assert_eq!(exec(project, "", "cat $PODWRIGHT_OUTPUT/checkpoint").ok().stdout, "kept\n");
    dev.never_said("survived").never_said("met the last attempt");
    dev
}

/// Prints a digest of the working directory: its names, kinds, modes, targets and contents.
pub const PRINT_TREE: &str = r#"
echo agent $PPID
echo tree $({
  find . -type d; find . -type f -perm -100; find . -type f -exec sha256sum {} +
  find . -type l | while IFS= read -r link; do echo "$link -> $(readlink "$link")"; done
} | LC_ALL=C sort | sha256sum)
[ -z "${PODWRIGHT_RANK:-}" ] || exec sleep 600
"#;

/// Ends the process that joins the rank's agent to its stream.
const CUT_STREAM: &str = r#"for file in $(grep -ls 'agent-strea[m]' /proc/[0-9]*/cmdline); do
  folder=${file%/*}; tr '\0' '\n' < $folder/environ | grep -qxF "PODWRIGHT_AGENT=$PODWRIGHT_AGENT" && kill -9 ${folder#/proc/}
done"#;

/// The digest of what an image holds that is built now, with an empty cache.
fn cold_tree(project: &Project) -> String {
    let folder = tempfile::tempdir().unwrap();
    let workflow = json!({"version": 1, "name": "cold", "workspaces": {"code": {"path": project.path("code")}},
        "jobs": {"job": {"roles": [{"name": "rank", "image": "scratch", "workspaces": ["code"], "command": ["none"]}]}}});
    fs::write(folder.path().join("podwright.yaml"), workflow.to_string()).unwrap();
    shell(
        project
            .command("build --oci-layout image --cache-dir cache")
            .env_remove("PODWRIGHT_REGISTRY")
            .current_dir(&folder),
    );
    let blob = |descriptor: &Value| {
        folder.path().join("image/blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    };
    let read = |path: PathBuf| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let manifest = read(blob(&read(folder.path().join("image/index.json"))["manifests"][0]));
    for layer in manifest["layers"].as_array().unwrap() {
        let archive = flate2::read::GzDecoder::new(fs::File::open(blob(layer)).unwrap());
        tar::Archive::new(archive).unpack(folder.path().join("root")).unwrap();
    }
    let printed = shell(project.tool("sh").arg("main.sh").current_dir(folder.path().join("root/ws/code")));
    printed.split_once("tree ").unwrap().1.to_owned()
}

fn clear(path: &Path) {
    _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

/// A few names, so that edits meet: a file becomes a folder, a link takes a file's place, and so on.
fn random_path(root: &Path, random: &mut fastrand::Rng) -> PathBuf {
    let mut path = root.to_owned();
    for _ in 0..random.usize(1..4) {
        if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            clear(&path);
            fs::create_dir(&path).unwrap();
        }
        path.push(random.choice(["a", "b.py", "c d", "é.log"]).unwrap());
    }
    path
}

fn random_edit(root: &Path, random: &mut fastrand::Rng) {
    let path = random_path(root, random);
    let is_file = path.symlink_metadata().is_ok_and(|found| found.is_file());
    let size = random.choice([0, 8, 8, 8, 400_000]).unwrap();
    let contents: Vec<u8> = random.u64(..).to_le_bytes().repeat(size / 8);
    match random.usize(..12) {
        0 => clear(&path),
        1 => {
            let target = random_path(root, random);
            if !target.starts_with(&path) && !path.starts_with(&target) {
                clear(&target);
                _ = fs::rename(&path, target);
            }
        }
        2 => {
            clear(&path);
            symlink(random.choice(["a", "../b.py", "nowhere"]).unwrap(), path).unwrap();
        }
        3 => {
            clear(&path);
            fs::create_dir(path).unwrap();
        }
        4 if is_file => {
            fs::set_permissions(path, fs::Permissions::from_mode(random.choice([0o644, 0o755]).unwrap())).unwrap()
        }
        5 if is_file => {
            fs::write(path.with_extension("tmp"), contents).unwrap();
            fs::rename(path.with_extension("tmp"), path).unwrap();
        }
        6 if is_file => {
            fs::rename(&path, path.with_extension("bak")).unwrap();
            fs::write(&path, contents).unwrap();
            fs::remove_file(path.with_extension("bak")).unwrap();
        }
        7 => fs::write(root.join(".gitignore"), random.choice(["", "*.log", "/a/"]).unwrap()).unwrap(),
        8 | 9 => fs::write(root.join("always"), contents).unwrap(),
        _ => {
            if !is_file {
                clear(&path);
            }
            fs::write(path, contents).unwrap();
        }
    }
}

/// For a project of `PRINT_TREE`. `kill_rank` gets a rank and the process id of its agent.
pub fn check_random_edits(project: &Project, rounds: usize, kill_rank: impl Fn(usize, &str)) {
    let mut random = fastrand::Rng::with_seed(14);
    let root = project.path("code");
    let mut dev = Dev::start(project, "");
    dev.wait_for_both("tree");
    let agents = |dev: &Dev| dev.running.printed().matches("is being replaced").count();
    for round in 0..rounds {
        let rank = random.usize(..2);
        let mut cut = None;
        if round % 7 == 3 {
            cut = Some(Running::start(project.command(&format!("exec job --rank {rank} -- sh -c")).arg(CUT_STREAM)));
        }
        if round % 19 == 9 {
            let before = agents(&dev);
            kill_rank(rank, &dev.last(rank, "agent").unwrap());
            eventually("the rank's replacement", || (agents(&dev) > before).then_some(()));
            project.write("code/round", round.to_string());
        }
        // Later edits of a round land during the update for the first.
        for _ in 0..random.choice([1, 1, 2, 5]).unwrap() {
            random_edit(&root, &mut random);
            std::thread::sleep(std::time::Duration::from_millis(random.u64(..30)));
        }
        let expected = Some(cold_tree(project));
        eventually(&format!("round {round} on both ranks"), || {
            (0..2).all(|rank| dev.last(rank, "tree") == expected).then_some(())
        });
        cut.as_mut().map(Running::finish);
    }
    dev.never_said("replacing the ranks").interrupt();
}
