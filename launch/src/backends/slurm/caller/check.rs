//! What can be said of a run before the cluster is asked.

use podwright_spec::{Framework, Settings};

use crate::backends::slurm::components::{KNOWN_RESOURCES, find_conflict};
use crate::backends::slurm::rank::{Volume, is_passed_by_apptainer};
use crate::backends::slurm::root::Root;
use crate::backends::slurm::script::is_plain;
use crate::backends::slurm::uses_apptainer;
use crate::error::Error;
use crate::plan::Gang;
use crate::record::Run;

/// Returns the warnings.
pub(super) fn check(run: &Run, root: &Root) -> Result<Vec<String>, Error> {
    let gang = run.gang();
    let job = run.plan.declared_name();
    if let Some(conflict) = find_conflict(gang) {
        return Err(Error::misuse(format!("job {job}: {conflict}"), "give them the same `slurm` options"));
    }
    if gang.policy.framework == Framework::Mpi && !uses_apptainer(gang) && !is_plain(&root.path().to_string_lossy()) {
        let message = format!("job {job}: mpirun would split the path {}", root.path().display());
        return Err(Error::misuse(message, "use a `slurm.root` of letters, digits and / . _ -"));
    }
    let settings = gang.shapes.iter().map(|shape| &shape.settings);
    let mut names = settings.flat_map(|settings| settings.env.keys().chain(&settings.pass_env));
    if let Some(name) = names.find(|name| uses_apptainer(gang) && !is_passed_by_apptainer(name)) {
        let message = format!("job {job}: Apptainer cannot give a rank the variable {name}");
        return Err(Error::misuse(message, format!("set it in the command, as `[env, {name}=VALUE, ...]`")));
    }
    let unapplied = unapplied_settings(gang);
    if unapplied.is_empty() {
        return Ok(Vec::new());
    }
    Ok(vec![format!("job {job}: the slurm backend does not apply {}", unapplied.join(", "))])
}

fn unapplied_settings(gang: &Gang) -> Vec<&'static str> {
    let has_image = uses_apptainer(gang);
    let has_unapplied_volume = |settings: &Settings| {
        settings.volumes.iter().any(|volume| match Volume::of(volume) {
            Some(volume) => !has_image && !volume.is_in_place(),
            None => true,
        })
    };
    let has_unknown_resource =
        |it: &Settings| it.resources.keys().any(|name| !KNOWN_RESOURCES.contains(&name.as_str()));
    let settings = [
        ("`secrets`", gang.any_settings(|settings| !settings.secrets.is_empty())),
        ("some of its `volumes`", gang.any_settings(has_unapplied_volume)),
        ("`resources` other than cpu, memory and gpu", gang.any_settings(has_unknown_resource)),
        ("`pod`", gang.any_settings(|settings| !settings.pod.is_empty())),
        ("`nodeSelector`", gang.any_settings(|settings| !settings.node_selector.is_empty())),
        ("`tolerations`", gang.any_settings(|settings| !settings.tolerations.is_empty())),
        ("`labels`", gang.any_settings(|settings| !settings.labels.is_empty())),
        ("`annotations`", gang.any_settings(|settings| !settings.annotations.is_empty())),
        ("`entrypoint: image`", !has_image && gang.any_settings(|settings| settings.keeps_entrypoint)),
        ("`priorityClass`", gang.policy.priority_class.is_some()),
        ("`gang`", gang.policy.gang.is_some()),
    ];
    settings.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name).collect()
}
