//! Undoes Open MPI's default binding of a rank to as little as one core, which would starve the loader.

/// With any of these the user has chosen a binding. Open MPI 4 also turns its flags into them.
const VARIABLES: [&str; 7] = [
    "OMPI_MCA_hwloc_base_binding_policy",
    "OMPI_MCA_hwloc_base_cpu_set",
    "OMPI_MCA_orte_rankfile",
    "PRTE_MCA_hwloc_default_binding_policy",
    "PRTE_MCA_hwloc_default_cpu_list",
    "PRTE_MCA_rmaps_default_mapping_policy",
    "PRTE_MCA_rmaps_rank_file_path",
];
/// Open MPI 5 tells a rank nothing of these, so they are looked for on the launcher's command line.
const FLAGS: [&str; 7] = ["bind-to", "map-by", "cpu-set", "cpu-list", "rankfile", "cpus-per-proc", "cpus-per-rank"];
const LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "orterun", "orted", "prterun", "prted"];

/// Gives this thread, and those that it starts, all the cores that the launcher has.
pub fn use_the_launchers_cores() {
    let is_set = |name| std::env::var_os(name).is_some();
    let is_bound = is_set("OMPI_MCA_orte_bound_at_launch") || is_set("PRTE_LAUNCHED");
    if !is_bound || VARIABLES.into_iter().any(is_set) {
        return;
    }
    // A script may stand between the launcher and this process.
    let mut ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), |&process| parent_of(process));
    let Some(launcher) = ancestors.find(|&process| is_launcher(&command_of(process))) else { return };
    if !chooses_binding(&command_of(launcher)) {
        // SAFETY: the set is plain bits, and both calls are told its size.
        unsafe {
            let mut cores: libc::cpu_set_t = std::mem::zeroed();
            if libc::sched_getaffinity(launcher as libc::pid_t, size_of_val(&cores), &mut cores) == 0 {
                libc::sched_setaffinity(0, size_of_val(&cores), &cores);
            }
        }
    }
}

fn parent_of(process: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

/// Its words, each ended by a zero.
fn command_of(process: u32) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default()).into_owned()
}

/// Debian's names end in `.openmpi`.
fn is_launcher(command: &str) -> bool {
    let program = command.split('\0').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    LAUNCHERS.contains(&program.split('.').next().unwrap_or_default())
}

fn chooses_binding(command: &str) -> bool {
    let flags = command.split('\0').filter_map(|word| word.strip_prefix('-'));
    flags.filter_map(|flag| flag.trim_start_matches('-').split('=').next()).any(|flag| FLAGS.contains(&flag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_launchers_default_is_undone() {
        let read = |command: &str| {
            let command = command.replace(' ', "\0");
            (is_launcher(&command), chooses_binding(&command))
        };
        assert_eq!(read("prterun -n 2 yolotrain --name bind-to"), (true, false));
        assert_eq!(read("/usr/bin/mpirun.openmpi -n 2 --map-by slot:PE=4 yolotrain"), (true, true));
        assert_eq!(read("prterun -bind-to=core yolotrain"), (true, true));
        assert_eq!(read("bash mpirun"), (false, false));
    }
}
