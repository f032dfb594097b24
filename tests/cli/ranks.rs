//! Several ranks under Open MPI, on the CPU.

use std::process::Command;

use crate::harness::{Outcome, Scratch, train};
use crate::running::{Running, signal};

const RESULTS: &str = "runs/train/exp/results.csv";

fn on_this_machine(mut command: Command) -> Command {
    command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    command.env("OMPI_MCA_rmaps_base_oversubscribe", "1").env("OMPI_MCA_mpi_yield_when_idle", "1");
    command.env("OMPI_MCA_pml", "ob1").env("OMPI_MCA_btl", "self,vader");
    command
}

fn mpirun(scratch: &Scratch, ranks: &str, args: &[&str]) -> Command {
    on_this_machine(scratch.command_under(&["mpirun", "-n", ranks], args))
}

/// The process that `launcher` started last.
fn last_child(launcher: u32) -> u32 {
    let ids = std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let status = |id: &u32| std::fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    ids.filter(|id| status(id).contains(&format!("\nPPid:\t{launcher}\n"))).max().unwrap()
}

#[test]
fn two_ranks_with_sync_bn_follow_one_rank() {
    let scratch = Scratch::with_dataset();
    scratch.write("brisk.yaml", "lr0: 0.1\n");
    let flags = train(&["--noplots", "--batch-size", "4", "--epochs", "4", "--hyp", "brisk.yaml"]);
    scratch.run(&flags).succeeded();
    let synced = Outcome::of(&mut mpirun(&scratch, "2", &[&flags[..], &["--sync-bn"]].concat())).succeeded();
    assert_eq!(synced.stderr.matches("2 ranks on CPU").count(), 1, "{}", synced.stderr);
    Outcome::of(&mut on_this_machine(scratch.command(&[&flags[..], &["--device", "cpu,cpu"]].concat()))).succeeded();

    let [synced, apart] = ["exp2", "exp3"].map(|run| scratch.loss_difference("exp", run, 4));
    // The table has five significant digits.
    assert!(synced < 2e-4 && apart > 2e-3, "{synced} {apart}");
    assert_eq!(scratch.path("runs/train").read_dir().unwrap().count(), 3);
}

#[test]
fn a_rank_that_is_stopped_or_killed_loses_no_checkpoint_and_any_number_resumes() {
    let scratch = Scratch::with_dataset();
    let mut command = mpirun(&scratch, "2", &train(&["--noplots", "--batch-size", "3", "--epochs", "1000"]));
    for name in ["TERM", "KILL"] {
        let running = Running::until(&scratch, command, RESULTS, scratch.table(RESULTS).len() + 2);
        signal(name, last_child(running.id()));
        let outcome = running.wait();
        assert_ne!(outcome.code, Some(0));
        assert_eq!(outcome.stderr.contains("mpirun -n 2 yolotrain --resume"), name == "TERM", "{}", outcome.stderr);
        command = mpirun(&scratch, "3", &["--resume"]);
    }
    let before = scratch.table(RESULTS);
    scratch.run(&["--resume", "--epochs", &(before.len() + 2).to_string()]).succeeded();
    let after = scratch.table(RESULTS);
    assert!(after.starts_with(&before) && after.iter().map(|row| row[0] as usize).eq(0..before.len() + 2));
}
