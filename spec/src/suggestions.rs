//! Hints for a name that is not known.

/// Edit distance is slow, so among more names than this only the likeliest are compared.
const MOST_COMPARED: usize = 64;
const MOST_LISTED: usize = 30;
const LONGEST_COMPARED: usize = 80;

/// A hint for an unknown name: the nearest known one, or else the known ones.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    if known.is_empty() {
        return "there are none to choose from".to_owned();
    }
    match nearest(typed, &known) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("the choices are {}", known[..known.len().min(MOST_LISTED)].join(", ")),
    }
}

/// The known name that `typed` is probably a misspelling of.
pub(crate) fn nearest<'a>(typed: &str, known: &[&'a str]) -> Option<&'a str> {
    let mut candidates: Vec<_> = known.iter().map(|name| (rough_distance(typed, name), *name)).collect();
    if candidates.len() > MOST_COMPARED {
        candidates.select_nth_unstable(MOST_COMPARED);
        candidates.truncate(MOST_COMPARED);
    }
    let typed = normalise(typed);
    let distances = candidates.into_iter().map(|(_, name)| (strsim::osa_distance(&typed, &normalise(name)), name));
    let (distance, name) = distances.min()?;
    let allowed = (typed.chars().count() / 3).max(1);
    if distance <= allowed { Some(name) } else { None }
}

/// Case, `_` and `-` do not count as differences.
pub(crate) fn normalise(name: &str) -> String {
    name.chars().filter(|c| !matches!(c, '_' | '-')).take(LONGEST_COMPARED).collect::<String>().to_lowercase()
}

/// The number of bytes left once the equal start and the equal end are taken away. One typing mistake leaves one or two.
fn rough_distance(a: &str, b: &str) -> usize {
    let is_equal = |(a, b): &(u8, u8)| a.eq_ignore_ascii_case(b);
    let start = a.bytes().zip(b.bytes()).take_while(is_equal).count();
    let end = a.bytes().rev().zip(b.bytes().rev()).take_while(is_equal).count();
    a.len().max(b.len()) - (start + end).min(a.len()).min(b.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_mistake_is_found_among_many_names() {
        let names: Vec<String> = (0..5000).map(|number| format!("train-{number}-large")).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        for typed in ["rtain-4321-large", "train-4321-lage", "train_4321-large", "Train-4321-large"] {
            assert_eq!(nearest(typed, &names), Some("train-4321-large"), "{typed}");
        }
        assert_eq!(nearest("evaluate", &names), None);
    }
}
