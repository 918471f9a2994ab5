//! The command lines that start Podwright in a warm rank.

use crate::backend::INTERNAL_COMMAND;
use crate::plan::Dev;

/// Raised with every change to the messages. An agent refuses any other.
pub(super) const REVISION: &str = "1";

pub(super) const AGENT_TASK: &str = "agent";
pub(super) const STREAM_TASK: &str = "agent-stream";
pub(super) const ENTER_TASK: &str = "agent-enter";
pub(super) const COPY_TASK: &str = "agent-copy";

/// Names the folder with the agent's socket.
pub(crate) const FOLDER_VARIABLE: &str = "PODWRIGHT_AGENT";
/// That folder in a container.
pub(crate) const FOLDER_MOUNT: &str = "/podwright/dev";

impl Dev {
    fn command(&self, shape: usize, task: &str, arguments: impl IntoIterator<Item = String>) -> Vec<String> {
        let mut words = self.shapes[shape].program.clone();
        words.extend([INTERNAL_COMMAND.to_owned(), task.to_owned()]);
        words.extend(arguments);
        words
    }

    /// The rank's first process. `copies` are the volumes that hold its workspaces; it writes to no other volume.
    pub(crate) fn agent_command(&self, shape: usize, root: &str, copies: &[String]) -> Vec<String> {
        let settings = [REVISION.to_owned(), root.to_owned(), self.idle_seconds.to_string()];
        self.command(shape, AGENT_TASK, settings.into_iter().chain(copies.iter().cloned()))
    }

    /// Joins its input and output to the agent.
    pub(super) fn stream_command(&self, shape: usize) -> Vec<String> {
        self.command(shape, STREAM_TASK, self.shapes[shape].folders.clone())
    }

    /// Runs `command` with the variables that the rank's program has now.
    pub fn enter_command(&self, shape: usize, command: Vec<String>) -> Vec<String> {
        self.command(shape, ENTER_TASK, command)
    }

    /// Copies each folder into `target`, under its position in the list.
    pub(crate) fn copy_command(&self, shape: usize, target: &str, folders: &[String]) -> Vec<String> {
        self.command(shape, COPY_TASK, std::iter::once(target.to_owned()).chain(folders.iter().cloned()))
    }
}
