//! Draws a plan's stages as text, DOT or Mermaid.

use std::collections::VecDeque;

use podwright_engine::{Outcome, Report};

use super::phrases::outcome_word;
use super::printable;
use crate::arguments::GraphFormat;

/// A deeper tree goes on at the left margin. Otherwise the indentation of a long chain would grow with its square.
const DEEPEST_LEVEL: usize = 20;

pub(crate) fn draw_graph(stages: &[Report], format: GraphFormat) -> String {
    let text = match format {
        GraphFormat::Text => draw_trees(stages),
        GraphFormat::Dot => draw_dot(stages),
        GraphFormat::Mermaid => draw_mermaid(stages),
    };
    printable(&text)
}

fn outcome(stage: &Report) -> &'static str {
    outcome_word(stage.outcome, true)
}

fn draw_dot(stages: &[Report]) -> String {
    let mut text = "digraph podwright {\n  rankdir=LR\n  node [shape=box]\n".to_owned();
    for (position, stage) in stages.iter().enumerate() {
        let label = stage.id.replace('\\', "\\\\").replace('"', "\\\"");
        let style = if stage.outcome == Outcome::Cached { "dashed" } else { "bold" };
        text += &format!("  s{position} [label=\"{label}\\n{}\", style={style}]\n", outcome(stage));
    }
    text + &draw_edges(stages, "->") + "}\n"
}

fn draw_mermaid(stages: &[Report]) -> String {
    let mut text = "flowchart LR\n  classDef cached stroke-dasharray: 4 4\n".to_owned();
    for (position, stage) in stages.iter().enumerate() {
        let label = stage.id.replace('#', "#35;").replace('"', "#quot;").replace('<', "#lt;");
        let class = if stage.outcome == Outcome::Cached { ":::cached" } else { "" };
        text += &format!("  s{position}[\"{label}<br>{}\"]{class}\n", outcome(stage));
    }
    text + &draw_edges(stages, "-->")
}

fn draw_edges(stages: &[Report], arrow: &str) -> String {
    let mut text = String::new();
    for (position, stage) in stages.iter().enumerate() {
        for before in &stage.after {
            text += &format!("  s{before} {arrow} s{position}\n");
        }
    }
    text
}

/// A tree for each stage that no other needs. Below a stage are those that it needs, shown only the first time.
fn draw_trees(stages: &[Report]) -> String {
    let mut is_needed = vec![false; stages.len()];
    for &before in stages.iter().flat_map(|stage| &stage.after) {
        is_needed[before] = true;
    }
    let roots = (0..stages.len()).filter(|&position| !is_needed[position]).collect();
    let mut trees = Trees { stages, roots, is_expanded: vec![false; stages.len()], text: String::new() };
    while let Some(root) = trees.roots.pop_front() {
        if !trees.is_expanded[root] {
            trees.draw(root, 0, "");
        }
    }
    trees.text
}

struct Trees<'a> {
    stages: &'a [Report],
    roots: VecDeque<usize>,
    is_expanded: Vec<bool>,
    text: String,
}

impl Trees<'_> {
    /// Ends the current line with this stage, and puts `indent` before each line below it.
    fn draw(&mut self, position: usize, level: usize, indent: &str) {
        let stage = &self.stages[position];
        self.text += &format!("{} [{}]", stage.id, outcome(stage));
        if !stage.after.is_empty() && self.is_expanded[position] {
            self.text += " (as above)\n";
            return;
        }
        if !stage.after.is_empty() && level == DEEPEST_LEVEL {
            self.text += " (continued below)\n";
            self.roots.push_front(position);
            return;
        }
        self.text += "\n";
        self.is_expanded[position] = true;
        for before in &stage.after {
            let is_last = stage.after.last() == Some(before);
            let (branch, trunk) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            self.text += &format!("{indent}{branch}");
            self.draw(*before, level + 1, &format!("{indent}{trunk}"));
        }
    }
}
