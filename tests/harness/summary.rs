//! Reads what `--json` prints.

use serde_json::Value;

#[derive(Debug)]
pub struct Summary(pub Value);

impl Summary {
    pub fn stages(&self, kind: &str) -> Vec<&Value> {
        self.0["stages"].as_array().unwrap().iter().filter(|stage| stage["kind"] == kind).collect()
    }

    /// The result of each stage of this kind.
    pub fn results(&self, kind: &str) -> Vec<&str> {
        self.stages(kind).iter().map(|stage| stage["result"].as_str().unwrap()).collect()
    }

    /// The ids of the stages that ran.
    pub fn ran(&self) -> Vec<&str> {
        let stages = self.0["stages"].as_array().unwrap().iter();
        stages.filter(|stage| stage["result"] == "ran").map(|stage| stage["id"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn reason(&self, id: &str) -> &str {
        let stage = self.0["stages"].as_array().unwrap().iter().find(|stage| stage["id"] == id);
        stage.unwrap_or_else(|| panic!("no stage {id} in {self:?}"))["reason"].as_str().unwrap()
    }

    pub fn uploaded(&self) -> u64 {
        self.0["uploadedBytes"].as_u64().unwrap()
    }

    /// One field of each of the job's ranks.
    pub fn ranks(&self, job: &str, field: &str) -> Vec<Value> {
        self.0["jobs"][job]["ranks"].as_array().unwrap().iter().map(|rank| rank[field].clone()).collect()
    }

    pub fn images(&self, job: &str) -> Vec<String> {
        self.ranks(job, "image").iter().map(|image| image.as_str().unwrap().to_owned()).collect()
    }

    pub fn digests(&self, job: &str) -> Vec<String> {
        self.images(job).iter().map(|image| image.rsplit('@').next().unwrap().to_owned()).collect()
    }

    pub fn run(&self, job: &str) -> String {
        self.0["jobs"][job]["run"].as_str().unwrap().to_owned()
    }
}
