//! Chooses a framework and a base image for a Python project.

use pep508_rs::pep440_rs::{Version, VersionSpecifiers};

use super::dependencies::Dependencies;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framework {
    Jax,
    Torch,
    TensorFlow,
    Mpi,
}

/// A JAX project often loads its data with one of the next two, and any of them may use MPI.
const BY_PRIORITY: [Framework; 4] = [Framework::Jax, Framework::Torch, Framework::TensorFlow, Framework::Mpi];

/// A framework's own image.
struct Release {
    tag: &'static str,
    /// The 11 of Python 3.11.
    python: u64,
}

/// Newest first. Each holds the torchvision and torchaudio that were released with it.
const TORCH_RELEASES: [Release; 13] = [
    Release { tag: "2.10.0-cuda12.8-cudnn9-runtime", python: 12 },
    Release { tag: "2.9.1-cuda12.8-cudnn9-runtime", python: 11 },
    Release { tag: "2.9.0-cuda12.8-cudnn9-runtime", python: 11 },
    Release { tag: "2.8.0-cuda12.8-cudnn9-runtime", python: 11 },
    Release { tag: "2.7.1-cuda12.6-cudnn9-runtime", python: 11 },
    Release { tag: "2.7.0-cuda12.6-cudnn9-runtime", python: 11 },
    Release { tag: "2.6.0-cuda12.4-cudnn9-runtime", python: 11 },
    Release { tag: "2.5.1-cuda12.4-cudnn9-runtime", python: 11 },
    Release { tag: "2.5.0-cuda12.4-cudnn9-runtime", python: 11 },
    Release { tag: "2.4.1-cuda12.4-cudnn9-runtime", python: 11 },
    Release { tag: "2.4.0-cuda12.4-cudnn9-runtime", python: 11 },
    Release { tag: "2.3.1-cuda12.1-cudnn8-runtime", python: 10 },
    Release { tag: "2.2.2-cuda12.1-cudnn8-runtime", python: 10 },
];
const TENSORFLOW_RELEASES: [Release; 4] = [
    Release { tag: "2.19.0-gpu", python: 11 },
    Release { tag: "2.18.0-gpu", python: 11 },
    Release { tag: "2.17.0-gpu", python: 11 },
    Release { tag: "2.16.1-gpu", python: 11 },
];
/// The minor versions of Python 3, in the order of preference.
const PYTHONS: [u64; 7] = [12, 13, 11, 10, 14, 9, 8];

pub(super) struct Base {
    /// As YAML.
    pub image: String,
    pub provided: Vec<&'static str>,
}

/// What a project says about its Python.
pub(super) struct WantedPython {
    pub required: VersionSpecifiers,
    /// From `.python-version`. It does not rule out a framework's image.
    pub preferred: Option<u64>,
}

impl WantedPython {
    fn allows(&self, minor: u64) -> bool {
        // An image's patch version is not known here.
        (0..30).any(|patch| self.required.contains(&Version::new([3, minor, patch])))
    }

    fn slim_image(&self) -> String {
        let minor = self.preferred.into_iter().chain(PYTHONS).find(|minor| self.allows(*minor)).unwrap_or(PYTHONS[0]);
        format!("python:3.{minor}-slim")
    }
}

impl Framework {
    /// As the workflow file spells it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Jax => "jax",
            Self::Torch => "torch",
            Self::TensorFlow => "tensorflow",
            Self::Mpi => "mpi",
        }
    }

    /// Its own package first, and then others that need it.
    fn packages(self) -> &'static [&'static str] {
        match self {
            Self::Jax => &["jax", "flax"],
            Self::Torch => {
                &["torch", "torchvision", "torchaudio", "lightning", "pytorch-lightning", "accelerate", "deepspeed"]
            }
            Self::TensorFlow => &["tensorflow", "tensorflow-cpu"],
            Self::Mpi => &["mpi4py"],
        }
    }

    /// By what the project names, else by what its script imports, else by its indirect dependencies.
    pub(super) fn of(dependencies: &Dependencies, script: &str) -> Option<Self> {
        let first_with = |is_used: &dyn Fn(&str) -> bool| {
            BY_PRIORITY.into_iter().find(|framework| framework.packages().iter().any(|name| is_used(name)))
        };
        first_with(&|name| dependencies.names_directly(name))
            .or_else(|| first_with(&|name| imports(script, name)))
            .or_else(|| first_with(&|name| dependencies.has(name)))
            .or_else(|| script.contains("init_process_group").then_some(Self::Torch))
    }
}

fn imports(script: &str, module: &str) -> bool {
    script.lines().any(|line| {
        let mut words = line.split([' ', '\t', '.', ',']).filter(|word| !word.is_empty());
        matches!(words.next(), Some("import" | "from")) && words.next() == Some(module)
    })
}

/// The framework's newest image that holds versions which the project allows. With none, the packages are all
/// installed on plain Python, which makes a larger upload but never another version.
pub(super) fn choose(framework: Option<Framework>, dependencies: &Dependencies, python: &WantedPython) -> Base {
    let plain = Base { image: python.slim_image(), provided: Vec::new() };
    let (repository, releases) = match framework {
        Some(Framework::Torch) => ("pytorch/pytorch", &TORCH_RELEASES[..]),
        Some(Framework::TensorFlow) if !dependencies.has("tensorflow-cpu") => {
            ("tensorflow/tensorflow", &TENSORFLOW_RELEASES[..])
        }
        Some(Framework::Mpi) => {
            return Base {
                image: format!("{{from: \"{}\", apt: [openssh-server, openmpi-bin]}}", plain.image),
                ..plain
            };
        }
        _ => return plain,
    };
    for release in releases.iter().filter(|release| python.allows(release.python)) {
        let version = release.tag.split('-').next().unwrap_or_default();
        let mut packages = Vec::new();
        if framework == Some(Framework::Torch) {
            packages.push(("torch", version.to_owned()));
            let companions = [("torchvision", torchvision_for(version)), ("torchaudio", version.to_owned())];
            packages.extend(companions.into_iter().filter(|(name, _)| dependencies.has(name)));
        } else {
            packages.push(("tensorflow", version.to_owned()));
        }
        if packages.iter().all(|(name, version)| dependencies.allows(name, version)) {
            let provided = packages.into_iter().map(|(name, _)| name).collect();
            return Base { image: format!("{repository}:{}", release.tag), provided };
        }
    }
    plain
}

/// torch 2.5.1 was released with torchvision 0.20.1, and so on.
fn torchvision_for(torch: &str) -> String {
    let numbers: Vec<u64> = torch.split('.').filter_map(|number| number.parse().ok()).collect();
    match numbers[..] {
        [2, minor, patch] => format!("0.{}.{patch}", minor + 15),
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(requirements: &str, python: &str) -> String {
        let mut dependencies = Dependencies::default();
        for requirement in requirements.split(' ') {
            dependencies.add_requirement(requirement);
        }
        let python = WantedPython { required: python.parse().unwrap(), preferred: None };
        let base = choose(Framework::of(&dependencies, ""), &dependencies, &python);
        format!("{} {}", base.image.split('-').next().unwrap(), base.provided.join(",")).trim().to_owned()
    }

    #[test]
    fn a_frameworks_image_is_chosen_only_if_its_versions_fit() {
        for (requirements, python, expected) in [
            ("torch==2.5.1", "", "pytorch/pytorch:2.5.1 torch"),
            ("Torch==2.5.1+cu121", "", "pytorch/pytorch:2.5.1 torch"),
            ("torch>=2,<2.7", ">=3.10.4", "pytorch/pytorch:2.6.0 torch"),
            ("torchvision==0.19.1", "", "pytorch/pytorch:2.4.1 torch,torchvision"),
            ("accelerate", "<3.11", "pytorch/pytorch:2.3.1 torch"),
            ("torch==2.5.1", ">=3.13", "python:3.13"),
            ("torch==1.13.1", "==3.9.*", "python:3.9"),
            ("tensorflow~=2.17.0", "", "tensorflow/tensorflow:2.17.0 tensorflow"),
            ("jax[cuda12] tensorflow", "", "python:3.12"),
        ] {
            assert_eq!(chosen(requirements, python), expected, "{requirements} on {python}");
        }
    }
}
