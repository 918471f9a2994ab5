//! Draws a plan's stages as text, DOT or Mermaid.

use podwright_engine::{Outcome, Report};

use super::printable;
use super::tables::outcome_word;
use crate::arguments::GraphFormat;

pub(crate) fn draw_graph(stages: &[Report], format: GraphFormat) -> String {
    let word = |stage: &Report| outcome_word(stage.outcome, true);
    let edges = || stages.iter().enumerate().flat_map(|(to, stage)| stage.after.iter().map(move |from| (*from, to)));
    let mut lines = Vec::new();
    match format {
        GraphFormat::Text => {
            let mut drawn = vec![false; stages.len()];
            let last: Vec<usize> = (0..stages.len()).filter(|stage| edges().all(|(from, _)| from != *stage)).collect();
            last.into_iter().for_each(|stage| tree(stages, stage, ("", ""), &mut drawn, &mut lines));
        }
        GraphFormat::Dot => {
            lines.push("digraph podwright {\n  rankdir=LR\n  node [shape=box]".to_owned());
            for (position, stage) in stages.iter().enumerate() {
                let (label, style) = (
                    stage.id.replace('\\', "\\\\").replace('"', "\\\""),
                    if stage.outcome == Outcome::Cached { "dashed" } else { "bold" },
                );
                lines.push(format!("  s{position} [label=\"{label}\\n{}\", style={style}]", word(stage)));
            }
            lines.extend(edges().map(|(from, to)| format!("  s{from} -> s{to}")).chain(["}".to_owned()]));
        }
        GraphFormat::Mermaid => {
            lines.push("flowchart LR\n  classDef cached stroke-dasharray: 4 4".to_owned());
            for (position, stage) in stages.iter().enumerate() {
                let label = stage.id.replace('#', "#35;").replace('"', "#quot;").replace('<', "#lt;");
                lines.push(format!(
                    "  s{position}[\"{label}<br>{}\"]{}",
                    word(stage),
                    if stage.outcome == Outcome::Cached { ":::cached" } else { "" }
                ));
            }
            lines.extend(edges().map(|(from, to)| format!("  s{from} --> s{to}")));
        }
    }
    printable(&lines.join("\n")) + "\n"
}

/// A stage, and below it those that it comes after. One that several need is unfolded once.
fn tree(
    stages: &[Report],
    position: usize,
    (branch, indent): (&str, &str),
    drawn: &mut [bool],
    lines: &mut Vec<String>,
) {
    let (stage, is_repeat) = (&stages[position], std::mem::replace(&mut drawn[position], true));
    lines.push(format!(
        "{branch}{} [{}]{}",
        stage.id,
        outcome_word(stage.outcome, true),
        if is_repeat && !stage.after.is_empty() { " (as above)" } else { "" }
    ));
    for before in stage.after.iter().filter(|_| !is_repeat) {
        let (branch, trunk) =
            if stage.after.last() == Some(before) { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        tree(stages, *before, (&format!("{indent}{branch}"), &format!("{indent}{trunk}")), drawn, lines);
    }
}
