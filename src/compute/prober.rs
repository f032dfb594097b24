//! Has a child process answer questions, so that a driver's crash or hang costs one verdict and not the run.
//!
//! The child is this program again. It reads a line of JSON for each question, and prints one for each answer. Another
//! program that uses the library must not be started again, so there the questions are answered in the process.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::question::{Answer, Question};
use crate::device::{self, Address, Api, Target};
use crate::error::{Error, ErrorKind, Result};

/// The only argument of the child.
pub const CHILD_FLAG: &str = "--answer-gpu-questions";
/// Starts an answer's line. Drivers and layers print there too.
const ANSWER: &str = "yolotrain answers ";

static ALLOWED: AtomicBool = AtomicBool::new(false);
static CHILD: Mutex<Option<Child>> = Mutex::new(None);

#[derive(Serialize, Deserialize)]
enum Order {
    Start(Api),
    Ask(Address, Box<Question>),
}

/// The error is a lack of memory.
type Reply = Result<Answer, String>;

/// Says that this executable runs [`serve`] when given [`CHILD_FLAG`].
pub fn allow_child() {
    ALLOWED.store(true, Ordering::Relaxed);
}

pub fn has_child() -> bool {
    ALLOWED.load(Ordering::Relaxed)
}

pub fn ask(target: &Target, question: &Question) -> Result<Answer> {
    if !has_child() {
        return question.answer(target);
    }
    // A software adapter compiles and computes on the CPU, and Windows' old shader compiler is slow too.
    let seconds = if target.is_software() || target.lacks_dxc() { 900 } else { 180 };
    send(&Order::Ask(target.address, question.clone().into()), seconds)
}

/// What goes wrong when a process loads the API's drivers, if anything.
pub fn try_api(api: Api) -> Option<String> {
    match has_child().then(|| send(&Order::Start(api), 60)) {
        Some(Ok(Answer::Failed(reason))) => Some(reason),
        Some(Ok(_) | Err(_)) | None => None,
    }
}

/// Ends the child, which frees what it holds of the GPU.
pub fn dismiss() {
    CHILD.lock().unwrap_or_else(PoisonError::into_inner).take();
}

fn send(order: &Order, seconds: u64) -> Result<Answer> {
    let given = std::env::var("YOLOTRAIN_CHECK_SECONDS").ok().map(|text| text.trim().parse::<u64>());
    let unusable = |_| Error::input("YOLOTRAIN_CHECK_SECONDS is no whole number; set it to one, or unset it");
    let seconds = given.transpose().map_err(unusable)?.unwrap_or(seconds);
    let mut slot = CHILD.lock().unwrap_or_else(PoisonError::into_inner);
    let mut child = slot.take().map_or_else(Child::start, Ok).map_err(|cause| {
        Error::failed(format!("cannot start the process that checks the GPU: {cause}; try again, or use --device cpu"))
    })?;
    let line = serde_json::to_string(order).map_err(|cause| Error::failed(cause.to_string()))?;
    // If this fails, the child has died, which the wait below finds.
    let _ = child.process.stdin.as_mut().map(|input| writeln!(input, "{line}"));
    match child.replies.recv_timeout(Duration::from_secs(seconds)) {
        Ok(Ok(answer)) => {
            // After a failure the driver may be in any state, so the next question gets a new child.
            *slot = (!matches!(answer, Answer::Failed(_))).then_some(child);
            Ok(answer)
        }
        Ok(Err(message)) => Err(Error::new(ErrorKind::OutOfMemory, message)),
        Err(RecvTimeoutError::Timeout) => {
            Ok(Answer::Failed(format!("it gave no result in {seconds} s (YOLOTRAIN_CHECK_SECONDS sets that limit)")))
        }
        Err(RecvTimeoutError::Disconnected) => match child.process.wait() {
            Ok(status) if !was_stopped(status) => Ok(Answer::Failed(format!("the driver crashed ({status})"))),
            Ok(_) | Err(_) => Err(Error::failed("the process that checks the GPU was stopped or ran out of memory")),
        },
    }
}

/// Whether someone ended the process, which is no verdict on the driver.
fn was_stopped(status: ExitStatus) -> bool {
    /// SIGHUP, SIGINT, SIGKILL and SIGTERM.
    #[cfg(unix)]
    const SIGNALS: [i32; 4] = [1, 2, 9, 15];
    #[cfg(unix)]
    return std::os::unix::process::ExitStatusExt::signal(&status).is_some_and(|signal| SIGNALS.contains(&signal));
    // STATUS_CONTROL_C_EXIT.
    #[cfg(not(unix))]
    return status.code() == Some(0xC000_013A_u32 as i32);
}

struct Child {
    process: std::process::Child,
    replies: Receiver<Reply>,
}

impl Child {
    fn start() -> std::io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut process = command.arg(CHILD_FLAG).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (output, (found, replies)) = (process.stdout.take(), channel());
        std::thread::spawn(move || {
            for line in output.into_iter().flat_map(|output| BufReader::new(output).split(b'\n')).map_while(Result::ok)
            {
                let line = String::from_utf8_lossy(&line);
                match line.split_once(ANSWER).and_then(|(_, json)| serde_json::from_str(json).ok()) {
                    Some(reply) => drop(found.send(reply)),
                    None => drop(writeln!(std::io::stderr(), "{line}")),
                }
            }
        });
        Ok(Self { process, replies })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // At the end of its input the child exits by itself, which lets its driver save the compiled shaders.
        drop(self.process.stdin.take());
        let has_ended = self.replies.recv_timeout(Duration::from_secs(2)) == Err(RecvTimeoutError::Disconnected);
        let _ = self.process.kill();
        // One that hangs inside a driver may not even die.
        if has_ended {
            let _ = self.process.wait();
        }
    }
}

/// The child's whole life. It ends with its input, even in the middle of a question, so it never outlives its parent.
pub fn serve() -> ! {
    let (found, orders) = channel::<Order>();
    std::thread::spawn(move || {
        let lines = std::io::stdin().lines().map_while(Result::ok);
        lines.map_while(|line| serde_json::from_str(&line).ok()).for_each(|order| drop(found.send(order)));
        std::process::exit(0);
    });
    for order in &orders {
        let answer = match order {
            Order::Start(api) => Ok(Answer::Passed(format!("{} adapters", device::find(api).len()), None)),
            Order::Ask(address, question) => match Target::at(address) {
                Ok(target) => question.answer(&target),
                Err(error) => Ok(Answer::Failed(error.to_string())),
            },
        };
        let reply: Reply = answer.map_err(|error| error.to_string());
        let _ = writeln!(std::io::stdout(), "{ANSWER}{}", serde_json::json!(reply));
    }
    std::process::exit(0)
}
