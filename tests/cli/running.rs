//! Runs that a test watches and interrupts.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::harness::{Outcome, Scratch};

/// A run that is still going. It does not outlive the test.
pub struct Running {
    child: Child,
    stderr: PathBuf,
}

impl Running {
    /// Returns once `table` has `rows` rows.
    pub fn until(scratch: &Scratch, mut command: Command, table: &str, rows: usize) -> Self {
        let stderr = scratch.path("stderr.txt");
        command.stdout(Stdio::null()).stderr(std::fs::File::create(&stderr).unwrap());
        let mut running = Self { child: command.spawn().unwrap(), stderr };
        while scratch.table(table).len() < rows {
            assert!(running.child.try_wait().unwrap().is_none(), "{}", scratch.read("stderr.txt"));
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        running
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn wait(mut self) -> Outcome {
        let code = self.child.wait().unwrap().code();
        Outcome { code, stdout: String::new(), stderr: std::fs::read_to_string(&self.stderr).unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Sends a signal, such as `TERM`, to a process that the test started.
pub fn signal(name: &str, process: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]).status().unwrap().success());
}
