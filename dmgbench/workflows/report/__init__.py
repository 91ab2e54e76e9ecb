"""The `report` workflow: conversion of result files to an HTML page or tables."""
