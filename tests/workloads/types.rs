// Accesses through a Box in an Option, a Vec and a slice.
use std::hint::black_box;

#[repr(C)]
pub struct Node {
    key: u64,
    next: Option<Box<Node>>,
}

#[repr(C)]
pub struct Point {
    x: u64,
    y: u64,
    z: u64,
}

#[no_mangle]
#[inline(never)]
pub fn sum_list(mut link: &Option<Box<Node>>) -> u64 {
    let mut sum = 0;
    while let Some(node) = link {
        sum += node.key;
        link = &node.next;
    }
    sum
}

#[no_mangle]
#[inline(never)]
pub fn index_vector(points: &Vec<Point>, index: usize) -> u64 {
    points[index].y
}

#[no_mangle]
#[inline(never)]
pub fn index_slice(points: &[Point], index: usize) -> u64 {
    points[index].z
}

fn main() {
    let points = black_box(vec![Point { x: 1, y: 2, z: 3 }]);
    let list = black_box(Some(Box::new(Node { key: points[0].x, next: None })));
    black_box(sum_list(&list) + index_vector(&points, black_box(0)) + index_slice(&points, black_box(0)));
}
