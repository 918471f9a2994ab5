//! The engine alone, with stages that only count, wait and fail.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use podwright_engine::Outcome::{Cached, Failed, Ran, Skipped, Undecided};
use podwright_engine::{
    Execution, Failure, Graph, Handle, Key, Lookup, Outcome, Produced, Progress, Report, Selection, Stage, StageKey,
    Store, Tree,
};
use tokio::sync::Barrier;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
struct Counts {
    runs: AtomicUsize,
    prepares: AtomicUsize,
    after_hits: AtomicUsize,
    running: AtomicUsize,
    most_running: AtomicUsize,
}

/// Its output is its setting in lower case, then its inputs' outputs. Some settings make it misbehave.
#[derive(Default)]
struct Step {
    setting: String,
    inputs: Vec<Handle<String>>,
    tree: Option<Arc<Tree>>,
    counts: Arc<Counts>,
    meeting: Option<Arc<Barrier>>,
    cancel: CancellationToken,
}

impl Stage for Step {
    type Facts = String;
    type Record = String;
    type Output = String;
    const KIND: &'static str = "step";
    const REVISION: u32 = 1;

    async fn prepare(&mut self) -> Result<(), Failure> {
        self.counts.prepares.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn observe(&self, key: &mut Key) -> Result<String, Failure> {
        let inputs: Vec<String> =
            self.inputs.iter().map(|input| Ok(input.get()?.to_string())).collect::<Result<_, Failure>>()?;
        key.add("the setting", &self.setting);
        key.add_list("the inputs", &inputs);
        self.tree.iter().for_each(|tree| key.add_tree("code".as_ref(), tree));
        Ok(self.setting.to_lowercase() + &inputs.concat())
    }

    async fn lookup(&self, _: StageKey, facts: &mut String, record: Option<String>) -> Result<Lookup<String>, Failure> {
        if self.setting == "learn" {
            facts.push_str("ed in the lookup");
        }
        Ok(record.map_or(Lookup::Miss, Lookup::Hit))
    }

    async fn after_hit(&self, _: StageKey, _: String, _: &String) -> Result<(), Failure> {
        self.counts.after_hits.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn run(&self, key: StageKey, output: String) -> Result<Produced<String, String>, Failure> {
        self.counts.runs.fetch_add(1, SeqCst);
        self.counts.most_running.fetch_max(self.counts.running.fetch_add(1, SeqCst) + 1, SeqCst);
        if let Some(meeting) = &self.meeting {
            meeting.wait().await;
        }
        tokio::task::yield_now().await;
        self.counts.running.fetch_sub(1, SeqCst);
        match self.setting.as_str() {
            "fail" => Err(Failure::new("it broke", "mend it")),
            "panic" => panic!("on purpose"),
            "cancel" => {
                self.cancel.cancel();
                std::future::pending().await
            }
            "key" => Ok(Produced::new(key.to_string(), None)),
            _ => Ok(Produced::new(output.clone(), Some(output))),
        }
    }
}

struct Silent;

impl Progress for Silent {}

struct Bench {
    folder: tempfile::TempDir,
    counts: Arc<Counts>,
    cancel: CancellationToken,
}

impl Bench {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), counts: Arc::default(), cancel: CancellationToken::new() }
    }

    fn store(&self) -> Store {
        Store::open(self.folder.path()).unwrap()
    }

    fn step(&self, setting: &str) -> Step {
        Step {
            setting: setting.to_owned(),
            counts: self.counts.clone(),
            cancel: self.cancel.clone(),
            ..Step::default()
        }
    }

    /// Each step has a setting and the positions of its inputs. Its id is `s` and its position.
    fn graph(&self, steps: &[(&str, &[usize])]) -> (Graph, Vec<Handle<String>>) {
        let (mut graph, mut handles) = (Graph::default(), Vec::<Handle<String>>::new());
        for (setting, inputs) in steps {
            let inputs: Vec<_> = inputs.iter().map(|input| handles[*input].clone()).collect();
            let after: Vec<_> = inputs.iter().map(Handle::index).collect();
            handles.push(graph.add(format!("s{}", handles.len()), after, Step { inputs, ..self.step(setting) }));
        }
        (graph, handles)
    }

    async fn execute(&self, store: Store, graph: Graph) -> Result<Vec<Report>, Failure> {
        let execution = Execution {
            store,
            scope: String::new(),
            parallelism: 3,
            progress: Arc::new(Silent),
            cancel: self.cancel.clone(),
        };
        tokio::time::timeout(Duration::from_secs(300), execution.run(graph)).await.expect("the execution ends")
    }

    async fn run(&self, steps: &[(&str, &[usize])]) -> Vec<Report> {
        self.execute(self.store(), self.graph(steps).0).await.unwrap()
    }

    /// Runs one step over the files of the folder `code`, and returns its output and its reason.
    async fn run_on_files(&self, setting: &str, files: &[(&str, &str)]) -> (String, String) {
        let code = self.folder.path().join("code");
        _ = fs::remove_dir_all(&code);
        fs::create_dir(&code).unwrap();
        files.iter().for_each(|(name, text)| fs::write(code.join(name), text).unwrap());
        let (tree, mut graph) = (Tree::scan(&self.store(), &Selection::all(&code)).unwrap(), Graph::default());
        let handle = graph.add("s".to_owned(), [], Step { tree: Some(Arc::new(tree)), ..self.step(setting) });
        let reason = self.execute(self.store(), graph).await.unwrap().remove(0).reason;
        (handle.get().unwrap().to_string(), reason)
    }
}

fn outcomes(reports: &[Report]) -> Vec<Outcome> {
    reports.iter().map(|report| report.outcome).collect()
}

#[tokio::test]
async fn independent_stages_run_side_by_side_up_to_the_bound() {
    let (bench, meeting, mut graph) = (Bench::new(), Arc::new(Barrier::new(3)), Graph::default());
    for name in (0..12).map(|n| n.to_string()) {
        graph.add(name.clone(), [], Step { meeting: Some(meeting.clone()), ..bench.step(&name) });
    }
    assert_eq!(outcomes(&bench.execute(bench.store(), graph).await.unwrap()), [Ran; 12]);
    assert_eq!(bench.counts.most_running.load(SeqCst), 3);
}

#[tokio::test]
async fn stages_with_equal_keys_run_once_and_are_reported_as_the_first() {
    let bench = Bench::new();
    let (graph, handles) = bench.graph(&[("a", &[]), ("a", &[]), ("b", &[0]), ("b", &[1])]);
    let reports = bench.execute(bench.store(), graph).await.unwrap();
    assert_eq!(
        reports.iter().map(|report| (&*report.id, &report.after[..])).collect::<Vec<_>>(),
        [("s0", &[][..]), ("s2", &[0])]
    );
    assert_eq!((bench.counts.runs.load(SeqCst), handles[3].get().unwrap().as_str()), (2, "ba"));
}

#[tokio::test]
async fn an_equal_output_stops_the_rebuild() {
    let bench = Bench::new();
    for (setting, expected) in
        [("a", [Ran, Ran]), ("a", [Cached, Cached]), ("A", [Ran, Cached]), ("c", [Ran, Ran]), ("a", [Cached, Cached])]
    {
        assert_eq!(outcomes(&bench.run(&[(setting, &[]), ("b", &[0])]).await), expected, "{setting}");
    }
}

#[tokio::test]
async fn the_reason_names_what_changed() {
    let bench = Bench::new();
    for (setting, files, reason) in [
        ("a", &[("x", "1"), ("y", "1")][..], "first run"),
        ("a", &[("x", "1"), ("y", "1")], "unchanged"),
        ("b", &[("x", "1"), ("y", "1")], "the setting changed"),
        ("b", &[("x", "2"), ("z", "1")], "code/x changed, code/z added, code/y removed"),
        ("b", &[("p", ""), ("q", ""), ("r", "")], "code/p added, code/q added, code/r added and 2 more"),
    ] {
        assert_eq!(bench.run_on_files(setting, files).await.1, reason);
    }
}

#[tokio::test]
async fn a_failure_skips_only_what_needs_it_and_is_not_cached() {
    for setting in ["fail", "panic"] {
        let (bench, steps) = (Bench::new(), [(setting, &[][..]), ("a", &[]), ("b", &[0, 1]), ("c", &[2]), ("d", &[1])]);
        assert_eq!(outcomes(&bench.run(&steps).await), [Failed, Ran, Skipped, Skipped, Ran]);
        let again = bench.run(&steps).await;
        assert_eq!(outcomes(&again), [Failed, Cached, Skipped, Skipped, Cached]);
        assert_eq!(again[3].reason, "s0 failed");
    }
}

#[tokio::test]
async fn cancelling_ends_a_running_stage_and_starts_no_other() {
    let bench = Bench::new();
    assert_eq!(outcomes(&bench.run(&[("a", &[]), ("cancel", &[0]), ("b", &[1])]).await), [Ran, Skipped, Skipped]);
    assert_eq!(bench.counts.runs.load(SeqCst), 2);
}

#[tokio::test]
async fn a_cycle_is_named_before_anything_runs() {
    let bench = Bench::new();
    let (mut graph, handles) = bench.graph(&[("a", &[]), ("b", &[0]), ("c", &[1]), ("d", &[2]), ("e", &[3])]);
    graph.order(handles[3].index(), handles[1].index());
    let failure = bench.execute(bench.store(), graph).await.unwrap_err();
    assert_eq!(
        (&*failure.message, bench.counts.runs.load(SeqCst)),
        ("these stages wait for each other: s1, s2, s3", 0)
    );
}

#[tokio::test]
async fn a_plan_runs_and_writes_nothing() {
    let bench = Bench::new();
    let plan =
        bench.execute(Store::read_only(bench.folder.path()), bench.graph(&[("a", &[]), ("b", &[0])]).0).await.unwrap();
    assert_eq!(outcomes(&plan), [Ran, Undecided]);
    assert_eq!((bench.counts.runs.load(SeqCst), fs::read_dir(bench.folder.path()).unwrap().count()), (0, 0));
}

#[tokio::test]
async fn what_the_lookup_learns_reaches_the_run() {
    assert_eq!(Bench::new().run_on_files("learn", &[]).await.0, "learned in the lookup");
}

#[tokio::test]
async fn the_step_after_a_hit_follows_neither_a_miss_nor_a_plan() {
    let (bench, steps) = (Bench::new(), [("a", &[][..])]);
    bench.run(&steps).await;
    let plan = bench.execute(Store::read_only(bench.folder.path()), bench.graph(&steps).0).await.unwrap();
    assert_eq!(outcomes(&plan), [Cached]);
    assert_eq!(bench.counts.after_hits.load(SeqCst), 0);
    bench.run(&steps).await;
    assert_eq!(bench.counts.after_hits.load(SeqCst), 1);
}

#[tokio::test]
async fn a_plan_prepares_nothing() {
    let (bench, steps) = (Bench::new(), [("a", &[][..])]);
    bench.execute(Store::read_only(bench.folder.path()), bench.graph(&steps).0).await.unwrap();
    assert_eq!(bench.counts.prepares.load(SeqCst), 0);
    bench.run(&steps).await;
    assert_eq!(bench.counts.prepares.load(SeqCst), 1);
}

/// If this changes, every cache and every shared build is lost.
#[tokio::test]
async fn a_key_is_the_same_in_every_folder_and_version() {
    assert_eq!(
        Bench::new().run_on_files("key", &[("x", "1")]).await.0,
        "807568fd70dcda6becfe21832afa32533af557ebc4cdbb6980905e4f8cafea74"
    );
}

#[tokio::test]
async fn a_damaged_record_is_a_miss() {
    let bench = Bench::new();
    bench.run_on_files("sound", &[]).await;
    for record in fs::read_dir(bench.folder.path().join("v1/records")).unwrap().map(|entry| entry.unwrap().path()) {
        if let Some(rest) = fs::read(&record).unwrap().strip_prefix(b"\"sound\"") {
            fs::write(record, [b"\"stale\"", rest].concat()).unwrap();
        }
    }
    assert_eq!(
        bench.run_on_files("sound", &[]).await,
        ("sound".to_owned(), "its last result is no longer in the cache".to_owned())
    );
}

#[tokio::test]
async fn executions_that_share_a_store_do_the_work_once() {
    let (bench, steps) = (Bench::new(), [("a", &[][..]), ("b", &[0])]);
    futures::future::join_all((0..4).map(|_| bench.run(&steps))).await;
    assert_eq!(bench.counts.runs.load(SeqCst), 2);
}
